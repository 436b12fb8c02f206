"""The Keras front end: `accelerate` for the models that you already have, on any of Keras's back ends."""

from importlib.util import find_spec

if not find_spec("keras"):  # to import it fails just as well for want of a back end
    raise ModuleNotFoundError("recurra.keras needs Keras: install recurra's `keras` extra")

from recurra.keras.convert import accelerate, restore

__all__ = ["accelerate", "restore"]
