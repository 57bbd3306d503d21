#include "base/secret.h"
#include "tests/unit/unit.h"

/* Words are parted by '|'. NULL if nothing is to be hidden. */
static const char *const commands[][2] = {
    {"--token|abc", "--token|(secret)"},
    {"--hf_token=abc", "--hf_token=(secret)"},
    {"--db-password|two words", "--db-password|(secret)"},
    {"wandb.api_key=0123abcd", "wandb.api_key=(secret)"},
    {"--wandb-key|0123456789abcdef0123", "--wandb-key|(secret)"},
    {"AWS_SECRET_ACCESS_KEY=a/b+c", "AWS_SECRET_ACCESS_KEY=(secret)"},
    {"sh|-c|HF_TOKEN=abc python a.py --apiKey 'x y'; ls",
     "sh|-c|HF_TOKEN=(secret) python a.py --apiKey '(secret)'; ls"},
    {"hf_aBcDeFgHiJkLmNoPqRsTuVwXyZaBcDeFgH", "(secret)"},
    {"--uri|https://ann:p@ss@host/x", "--uri|https://ann:(secret)@host/x"},
    {"https://host/x?token=abc&n=1", "https://host/x?token=(secret)&n=1"},
    {"-H|Authorization: Bearer abc.def", "-H|Authorization: Bearer (secret)"},
    {"--gitlab-token|AbCdEfGhIjKlMnOpQ/rs+t=", "--gitlab-token|(secret)"},
    {"--password|$uper1234", "--password|(secret)"},
    {"{\"api_key\": \"a b\",\"lr\":\"3\"}", "{\"api_key\": \"(secret)\",\"lr\":\"3\"}"},
    {"https://0123456789abcdef0123@github.com/a", "https://(secret)@github.com/a"},
    {"sk-proj-aBcDeFgHiJkLmNoPqRsT", "(secret)"},
    {"--metric_key|eval_recall_at_10|--eos-token|reserved_special_token_0", NULL},
    {"--s3-key|train-00000-of-00010.parquet|--cache-key|llama-3.1-8b-instruct", NULL},
    {"--max-tokens|4096|--tokenizer|gpt2|--eos_token|</s>|--mask-token=MASK", NULL},
    {"--use_auth_token|True|--password|--verbose", NULL},
    {"--token-file|t.txt|--secret-file=s|--label-key|caption", NULL},
    {"--out|hf_model_2024_llama_finetuned_v2|http://host:8080/a@b", NULL},
    {"sh|-c|HF_TOKEN=$TOKEN python a.py", NULL},
};

TABLE_TEST(what_is_plainly_a_secret, commands)
{
    AUTO_STRV struct strv words = strv_split(commands[_i][0], "|");
    AUTO_STRV struct strv wanted = strv_split(commands[_i][commands[_i][1] != NULL], "|");
    AUTO_STRV struct strv safe = secret_hide_in_words(words.items);
    for (size_t i = 0; i < wanted.count; i++)
        ck_assert_str_eq(safe.items[i], wanted.items[i]);
}

TEST(a_short_secret_is_not_found_inside_other_words)
{
    secret_remember("pw123");
    AUTO_FREE char *safe = secret_hide("'pw123' in pw1234.txt");
    ck_assert_str_eq(safe, "'(secret)' in pw1234.txt");
}
