/* A pinned Nettle is built from a few of its files, without its configure script. */
#include "tests/unit/unit.h"

#include <nettle/hmac.h>
#include <nettle/version.h>

TEST(hmac_sha256_gives_case_2_of_rfc_4231)
{
    static const uint8_t key[] = "Jefe";
    static const uint8_t text[] = "what do ya want for nothing?";
    struct hmac_sha256_ctx hmac;
    uint8_t digest[SHA256_DIGEST_SIZE];
    hmac_sha256_set_key(&hmac, sizeof key - 1, key);
    hmac_sha256_update(&hmac, sizeof text - 1, text);
#if NETTLE_VERSION_MAJOR >= 4
    hmac_sha256_digest(&hmac, digest);
#else
    hmac_sha256_digest(&hmac, sizeof digest, digest);
#endif
    ck_assert_mem_eq(digest,
                     "\x5b\xdc\xc1\x46\xbf\x60\x75\x4e\x6a\x04\x24\x26\x08\x95\x75\xc7"
                     "\x5a\x00\x3f\x08\x9d\x27\x39\x83\x9d\xec\x58\xb9\x64\xec\x38\x43",
                     sizeof digest);
}
