"""The JAX front end: recurrent layers as a pure function, for `jit`, `grad` and `vmap` on the CPU."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("recurra.jax needs JAX: install recurra's `jax` extra") from error

from recurra.jax.functional import initial_weights, recurrence

__all__ = ["initial_weights", "recurrence"]
