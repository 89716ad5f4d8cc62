"""The speed targets: the largest allowed ratio of lsops's time to a peer's, in one run."""

Targets = dict[tuple[str, str], float]  # (work, peer) -> ratio

_LONG_ROWS = ("solve, one row of 2^24", "solve, 4096 rows of 4096")
_AWKWARD = ("solve, 2^18 rows of 64", "solve, dim 0 of 4096 x 4096", "solve, 99.9% zeros")
_ORDERS = [f"fft, order {order}" for order in (1, 2, 3)]
_SMOOTHERS = ("solveh_banded", "pybaselines", "whittaker-eilers")
_ADAMS = ("LSAdam.step, ResNet-18", "LSAdamW.step, ResNet-18")

_EVERYWHERE: Targets = {
    ("solve, 100 elements", "torch.fft"): 1,
    **{(f"{work}, prime length", "2^24"): 1.1 for work in _ORDERS},
    **{(f"iteration, tanh CNN, batch {n}, sharpened", "not sharpened"): 1.1 for n in (256, 2048)},
    **{
        (f"iteration, {model}, {mode}", "Opacus"): 1
        for model in ("logistic regression", "MLP", "LeNet-5")
        for mode in ("hooks", "ghost")
    },
}

TARGETS: dict[str, Targets] = {
    "cpu": {
        **_EVERYWHERE,
        **{(work, "copy"): 1.3 for work in _LONG_ROWS},
        **{(work, "spttrs"): 1 / 10 for work in _LONG_ROWS},
        ("solve, one row of 2^24", "torch.fft"): 1 / 30,
        **{(work, "torch.fft"): 1 / 8 for work in _ORDERS},
        **{(work, "copy"): 3 for work in _AWKWARD},
        ("solve, sigma 1e6", "copy"): 4,
        ("solve, 4096 x 4096, reflect", "copy"): 1.3,
        ("solve, 4096 x 4096, a sigma for each row", "copy"): 1.5,
        ("solve, a 4096 x 4096 grid", "rfft2"): 1 / 1.5,
        **{("whittaker, 4096 lines of 512", peer): 1 / 10 for peer in _SMOOTHERS},
        **{("whittaker, one line of 1e6", peer): 1 for peer in _SMOOTHERS},
        ("whittaker, 40960 lines of 512", "a tenth of it"): 12,
        ("whittaker, one line of 1e7", "a tenth of it"): 12,
        ("LSSGD.step, ResNet-18's 3 x 3 kernels", "fused SGD"): 2,
        ("2^24 normal draws", "normal_"): 1 / 3,
        ("LSSGD.step, ResNet-18", "fused SGD"): 1.4,
        ("LSSGD.step, ResNet-18, momentum", "fused SGD"): 1.4,
        ("LSSGD.step, ResNet-18, layerwise=False", "fused SGD"): 1.4,
        ("LSSGD.step, ResNet-18, channels_last, momentum", "fused SGD"): 1.6,
        ("LSSGD.step, ResNet-18, order 2", "fused SGD"): 2.5,
        **{(work, "fused Adam"): 1.15 for work in _ADAMS},
        **{(f"{work}, noise", "fused Adam"): 2 for work in _ADAMS},
        **{
            (f"{name}.step, ResNet-18, correlated", "independent"): 1.7
            for name in ("LSSGD", "LSAdam")
        },
    },
    "cuda": {
        **_EVERYWHERE,
        **{(work, "copy"): 1.1 for work in _LONG_ROWS},
        ("solve, one row of 2^27", "copy"): 1.1,
        ("solve, prime length", "copy"): 1.1,
        **{(work, "torch.fft"): 1 / 3 for work in _ORDERS},
        **{(work, "copy"): 2 for work in _AWKWARD},
        ("solve, sigma 1e6", "copy"): 2.5,
        **{
            (work + way, peer): ratio
            for way in ("", ", graph replay")
            for work, peer, ratio in (
                ("solve, 2^24, out of place", "copy", 1.1),
                ("solve, 2^24, in place", "copy", 1.3),
                ("noise, solve and update, 2^24", "add_", 1.15),
                ("LSSGD.step, ResNet-50", "fused SGD", 1.25),
                ("LSSGD.step, ResNet-50, momentum", "fused SGD", 1.25),
            )
        },
        ("LSAdam.step, ResNet-50", "fused Adam"): 1.25,
        ("DPLSSGD.step, ResNet-18, batch 64", "one read"): 2.4,
        ("DPLSSGD.step, ResNet-18, batch 64", "Opacus"): 1 / 4,
        ("DPLSSGD.step, LeNet-5, batch 256", "Opacus"): 1 / 8,
    },
}
