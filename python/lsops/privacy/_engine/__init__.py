"""``make_private``, for a training loop that the script runs itself."""

from typing import NoReturn


def __getattr__(name: str) -> NoReturn:
    """Earlier releases had the engine's class here, and their pickles say so."""
    raise (ImportError if name == "PrivacyEngine" else AttributeError)(
        f"{__name__} has no {name}. Open a pickle of release 0.1 or 0.2 with "
        "lsops.privacy.load_pickle"
    )
