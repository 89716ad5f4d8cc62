"""Budgets for an iteration on the stand-in GPU, over the ordinary one. All come from counts."""

import pytest
import torch
from one_pass_support import Net, clipped, private
from torch.utils.checkpoint import checkpoint

from conftest import on_stand_in_gpu

pytestmark = on_stand_in_gpu


def costs(options, kind="run"):
    from stand_in_gpu.costs import count

    from bench import iteration

    args = iteration.options(["--device", "cuda", "--models", *options.split()])
    return [count(args.models[0], each, args) for each in ("ordinary", kind)]


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ("bert-base --tiny --batch 2", 1.5),
        ("gpt2-small --tiny --batch 2", 1.5),
        ("llama-1b --tiny --batch 2", 1.5),
        ("resnet", 3),
    ],
)
def test_launches(options, most):
    plain, ours = costs(options)
    assert len(ours.launches) <= most * len(plain.launches)
    assert ours.waits.total() <= plain.waits.total() + ("--tiny" not in options)


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ("bert-base --batch 256", 1.4),
        ("gpt2-small --batch 16 --tokens 1024", 1.4),
    ],
)
def test_bfloat16_stays_on_the_tensor_cores_and_waits_once(options, most):
    from stand_in_gpu.costs import flops_of

    plain, ours = costs(options + " --bfloat16")
    wide = (each for each in ours.launches if {t.dtype for t in each.inputs} == {"Float"})
    assert sum(map(flops_of, wide)) <= 0.005 * sum(map(flops_of, plain.launches))
    assert ours.seconds <= most * plain.seconds
    assert ours.peak <= 1.1 * plain.peak
    assert ours.waits.total() <= plain.waits.total() + 1


@pytest.mark.parametrize(
    "options", ["bert-base --batch 32 --tokens 512", "llama-1b --batch 8 --tokens 1024"]
)
def test_checkpointing_saves_memory(options):
    plain, ours = costs(options + " --bfloat16 --checkpointing")
    assert max(ours.peak, ours.first_peak) <= 1.5 * plain.peak
    assert ours.seconds <= 1.7 * plain.seconds


def test_checkpointing_saves_memory_in_a_script_s_loop():
    plain, ours = costs("bert-base --batch 32 --tokens 512 --bfloat16 --checkpointing", "engine")
    assert max(ours.peak, ours.first_peak) <= 1.5 * plain.peak


def test_a_checkpoint_frees_the_inputs_of_narrow_layers():
    def forward(m, x):
        for block in m.blocks.values():
            x = checkpoint(block, x, use_reentrant=False)
        return x[:, 0]

    def adapter(m, x):
        return x + m.down(x.repeat(1, 1, 16).tanh())

    blocks = {str(n): Net(adapter, down=torch.nn.Linear(64, 4)) for n in range(24)}
    run = private(Net(forward, blocks=torch.nn.ModuleDict(blocks)).cuda())
    x, before = torch.randn(5, 512, 4).cuda(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert clipped(run, [x]).any()
    assert torch.cuda.max_memory_allocated() - before < 8 * 16 * x.nbytes  # of the 24 inputs
