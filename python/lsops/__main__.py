"""``python -m lsops`` prints how the package was built and what it runs on."""

from . import build_info

if __name__ == "__main__":
    for name, value in build_info().items():
        print(f"{name}: {value}")
