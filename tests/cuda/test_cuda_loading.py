"""What a user is told where the CUDA kernels cannot run."""

from types import SimpleNamespace

import pytest
import torch

import lsops
from lsops import _native


def forget():
    _native._cuda.cache_clear()
    _native._module_for.cache_clear()


@pytest.fixture
def install(monkeypatch):
    """Stands a module, or the error that importing it raises, in for lsops._cuda."""

    def use(outcome, torch_cuda="13.0"):
        def import_module(name, package):
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        monkeypatch.setattr(_native, "importlib", SimpleNamespace(import_module=import_module))
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        forget()

    yield use
    forget()


def built(driver, problem="", runtime=13000):
    return SimpleNamespace(
        runtime_version=lambda: runtime,
        driver_version=lambda: driver,
        device_problem=lambda: problem,
    )


@pytest.mark.parametrize(
    ("outcome", "torch_cuda", "advice"),
    [
        (ModuleNotFoundError(), "13.0", "not built; reinstall lsops with LSOPS_CUDA=ON"),
        (ImportError("bad ELF"), "13.0", r"not loadable \(bad ELF\); reinstall"),
        (built(0, "insufficient"), "13.0", "no NVIDIA driver; install one"),
        (
            built(12040, "insufficient"),
            "12.4",
            r"CUDA 13\.0, but the driver supports only CUDA 12\.4",
        ),
        (built(13000, "no device is detected"), "13.0", "no device is detected; check nvidia-smi"),
        (built(13000), None, "install a CUDA build of torch"),
    ],
)
def test_one_warning_says_what_to_do_and_the_cpu_goes_on(install, outcome, torch_cuda, advice):
    install(outcome, torch_cuda)
    with pytest.warns(UserWarning, match=advice) as caught:
        assert not any(_native.has_kernels(torch.device("cuda", index)) for index in (0, 1))
    (warning,) = caught
    assert lsops.build_info()["cuda"] in str(warning.message)
    assert lsops.solve([3.0, 3.0]).tolist() == pytest.approx([3, 3])


def test_an_older_driver_that_works_is_accepted(install):
    install(module := built(12020, runtime=12080))
    assert lsops.build_info()["cuda"] == "available (CUDA 12.8)"
    assert _native.module(SimpleNamespace(is_cpu=False, is_cuda=True)) is module
    assert _native.resolve("cuda:1") == torch.device("cuda", 1)


def test_the_meta_device_is_refused():
    with pytest.raises(RuntimeError, match="no kernels for the device meta"):
        lsops.NoiseStream(device="meta")
