"""Two ranks of each of TRL's private trainers, with a resume. Each writes what it ended with."""

import sys
from pathlib import Path

import torch
from chat_support import chat_trainer, records
from trainer_support import join_group, weights


def trained(folder, form, processes, resume=None):
    """Each step takes all four authors."""
    arguments = {
        "per_device_train_batch_size": 4 // processes,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    arguments |= {"ddp_backend": "gloo"} if processes > 1 else {}
    options = {"privacy_unit": "author", "max_grad_norm": 0.5, "arguments": arguments}
    trainer = chat_trainer(folder, records(form, 8, is_even=False), **options)
    trainer.train(resume)
    return weights(trainer.model), trainer.privacy_report().history


def main(rank, folder):
    join_group(rank, folder)
    seen = {}
    for form in "messages", "pairs":
        whole = trained(folder / form, form, 2)
        torch.distributed.barrier()
        seen[form] = whole, trained(folder / "again", form, 2, str(folder / form / "checkpoint-1"))
    torch.save(seen, folder / f"rank{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
