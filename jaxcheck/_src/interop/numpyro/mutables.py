"""`numpyro.primitives.mutable` sites, such as the batch statistics of a neural network."""

from collections.abc import Callable, Collection

from numpyro.primitives import Messenger

from jaxcheck._src.compat.numpyro import Site, has_initial_value, is_scanned


class RequireFittedState(Messenger):
    """Handler that raises at a mutable site that would keep its initial value.

    Args:
        fn: The model function.
        fitted_names: The names of the sites whose fitted values the user passed.
    """

    def __init__(self, fn: Callable, fitted_names: Collection[str]) -> None:
        self.fitted_names = fitted_names
        super().__init__(fn)

    def process_message(self, message: Site) -> None:
        if message["type"] != "mutable":
            return
        is_unfitted = message["name"] not in self.fitted_names
        # `scan` substitutes sample sites only.
        if is_scanned(message) or (is_unfitted and has_initial_value(message)):
            raise ValueError(
                f"mutable site {message['name']!r} would take its initial value; declare it "
                "outside scan, and pass the fitted state in from_numpyro(..., "
                "param_values=svi_result.params | svi_result.state.mutable_state)"
            )
