"""A tiny language model under the Hugging Face Trainer. The test adds the recipe's last lines.

KILLED says where rank 0 is killed in each attempt, as in "step 3,save 20".
"""

import os
import signal

import torch
import transformers as hf

(args,) = hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses()
args.per_device_train_batch_size, args.num_train_epochs, args.disable_tqdm = 2, 2, True
args.logging_steps = args.save_steps
places = [*os.environ.get("KILLED", "").split(","), ""]
killed_at = places[int(os.environ["TORCHELASTIC_RESTART_COUNT"])]


class Trainer(hf.Trainer):
    def reach(self, place):
        if self.is_world_process_zero():
            with open("reached", "a") as file:
                print(place, self.state.global_step, file=file)
            if killed_at == f"{place} {self.state.global_step}":
                os.kill(os.getpid(), signal.SIGKILL)

    def training_step(self, *more, **named):
        self.reach("step")
        return super().training_step(*more, **named)

    def _save_optimizer_and_scheduler(self, *more):
        self.reach("save")
        super()._save_optimizer_and_scheduler(*more)


hf.set_seed(args.seed)
config = hf.GPT2Config(
    vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
texts = [{"input_ids": text, "labels": text} for text in torch.randint(32, (60, 8))]
trainer = Trainer(hf.GPT2LMHeadModel(config), args, train_dataset=texts)
