"""The state that the passes of `analysis.analyze_model` share."""

from dataclasses import dataclass, field, replace
from typing import Any

from jaxcheck._src.core.types import Params
from jaxcheck._src.interop.numpyro.backend import NumPyroBackend
from jaxcheck._src.interop.numpyro.handlers import (
    Trace,
)


@dataclass
class AnalysisState:
    """The state that the passes read and update.

    Attributes:
        backend: The backend with the results so far.
        inputs: The model's inputs.
        trace: A trace of the model at arbitrary parameters.
        params: Those parameters.
        data: The observed values, by response site.
        parents: See `SiteDependencies`.
        bound_parents: See `SiteDependencies`.
        unavailable: By use of the model, the reason why it is unavailable.
        notes: The notes that follow the summary of the sites in a report.
    """

    backend: NumPyroBackend
    inputs: tuple
    trace: Trace
    params: Params
    data: Params
    parents: dict[str, set[str]]
    bound_parents: dict[str, dict[str, set[str]]]
    unavailable: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def simulated_latents(self) -> set[str]:
        """The latent sites that a replicate may sample."""
        return {*self.backend.resampled_sites, *self.backend.discrete.likelihood_sites}

    def update_backend(self, **changes: Any) -> None:
        """Replace attributes of the backend."""
        self.backend = replace(self.backend, **changes)
