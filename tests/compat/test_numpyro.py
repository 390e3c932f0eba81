"""Contract tests for the NumPyro internals that jaxcheck depends on."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.primitives import Messenger, mutable

from jaxcheck._src.compat import numpyro as compat

HURDLES = compat.find_distribution_classes("HurdleProbs")

requires_hurdles = pytest.mark.skipif(not HURDLES, reason="this NumPyro has no hurdle distribution")

IGNORE_REVERSE_WARNING = pytest.mark.filterwarnings("ignore:scan.reverse=True. stacks")


class MessageCallback(Messenger):
    """Handler that calls `callback` on each message of type `message_type`."""

    def __init__(self, message_type, callback):
        self.message_type = message_type
        self.callback = callback
        super().__init__()

    def process_message(self, message):
        if message["type"] == self.message_type:
            self.callback(message)


def trace_model(model):
    return handlers.trace(handlers.seed(model, 0)).get_trace()


def run_scan(*, reverse=False):
    def step(carry, y):
        return carry, numpyro.sample("y", dist.Normal(), obs=y)

    numpyro.sample("outside", dist.Normal(), obs=0.0)
    return scan(step, 0.0, jnp.zeros(3), reverse=reverse)[1]


def create_mixture():
    mixing = dist.Categorical(np.array([0.5, 0.5]))
    return dist.MixtureGeneral(mixing, [dist.Normal(), dist.Laplace()])


@pytest.fixture(scope="module")
def masked_trace():
    mask = np.array([True, False])
    return trace_model(
        lambda: numpyro.sample("y", dist.Normal(np.zeros(2)), obs=np.ones(2), obs_mask=mask)
    )


def test_is_scanned():
    trace = trace_model(run_scan)
    assert compat.is_scanned(trace["y"])
    assert not compat.is_scanned(trace["outside"])


@IGNORE_REVERSE_WARNING
@pytest.mark.parametrize("reverse", [False, True])
def test_is_reversed_scan(reverse):
    flags = []
    with MessageCallback("control_flow", lambda x: flags.append(compat.is_reversed_scan(x))):
        run_scan(reverse=reverse)
    assert flags == [reverse]


def test_add_body_callback():
    def set_value(site):
        site["value"] = jnp.float32(7)

    with MessageCallback("control_flow", lambda x: compat.add_body_callback(x, set_value)):
        assert run_scan().tolist() == [7, 7, 7]


@IGNORE_REVERSE_WARNING
@pytest.mark.parametrize(("reverse", "expected"), [(False, [0, 1, 2]), (True, [2, 1, 0])])
def test_get_scan_iteration(reverse, expected):
    def set_value(site):
        site["value"] = compat.get_scan_iteration(site) * 1.0

    with MessageCallback("control_flow", lambda x: compat.add_body_callback(x, set_value)):
        assert run_scan(reverse=reverse).tolist() == expected


def test_disable_subsampling():
    with (
        MessageCallback("plate", compat.disable_subsampling),
        handlers.trace() as trace,
        numpyro.plate("rows", 4, subsample_size=2) as indices,
    ):
        numpyro.sample("y", dist.Normal(), obs=np.zeros(4))
    assert indices.tolist() == [0, 1, 2, 3]
    assert trace["y"]["scale"] is None


@pytest.mark.parametrize(("values", "expected"), [({}, True), ({"state": {"mean": 1.0}}, False)])
def test_has_initial_value(values, expected):
    trace = trace_model(handlers.substitute(lambda: mutable("state", {"mean": 0.0}), values))
    assert compat.has_initial_value(trace["state"]) is expected


def test_get_plate_depth():
    with handlers.trace() as trace:
        numpyro.sample("outside", dist.Normal(), obs=0.0)
        with numpyro.plate("rows", 2, dim=-3):
            numpyro.sample("inside", dist.Normal(), obs=np.zeros((2, 1, 1)))
    assert compat.get_plate_depth(trace["outside"]) == 0
    assert compat.get_plate_depth(trace["inside"]) == 3


def test_strip_history_prefix():
    funsor = pytest.importorskip("numpyro.contrib.funsor")

    def step(state, _):
        return numpyro.sample("state", dist.Bernoulli(0.25 + 0.5 * state)), None

    names = set()
    with (
        MessageCallback("sample", lambda message: names.add(message["name"])),
        funsor.enum(first_available_dim=-1),
    ):
        funsor.config_enumerate(lambda: scan(step, 0, None, length=3))()
    assert len(names) > 1
    assert {compat.strip_history_prefix(name) for name in names} == {"state"}


def test_strip_observed_suffix(masked_trace):
    (name,) = (name for name, site in masked_trace.items() if site.get("is_observed"))
    assert name != "y"
    assert compat.strip_observed_suffix(name) == "y"


def test_add_unobserved_suffix(masked_trace):
    site = masked_trace[compat.add_unobserved_suffix("y")]
    assert site["type"] == "sample"
    assert not site["is_observed"]


def test_has_unobserved_suffix(masked_trace):
    for name, site in masked_trace.items():
        is_latent = site["type"] == "sample" and not site["is_observed"]
        assert compat.has_unobserved_suffix(name) == is_latent


def test_get_distribution_mask():
    distribution = dist.Normal(np.zeros(2)).mask(np.array([True, False]))
    assert compat.get_distribution_mask(distribution).tolist() == [True, False]


def test_get_stored_attributes():
    attributes = compat.get_stored_attributes(dist.BernoulliLogits(2.0))
    assert attributes["logits"] == 2.0
    assert "probs" not in attributes


def test_get_components():
    mixture = create_mixture()
    mixing, components = compat.get_components(mixture).values()
    assert mixing is mixture.mixing_distribution
    assert isinstance(components, list)
    assert components == mixture.component_distributions

    same_family = dist.MixtureSameFamily(mixing, dist.Normal(np.zeros(2)))
    assert same_family.component_distribution in compat.get_components(same_family).values()

    base = dist.Normal()
    assert list(compat.get_components(base.mask(False)).values()) == [base]


def test_copy_distribution():
    class Subclass(dist.Normal):
        pass

    original = dist.Normal(1.0, 2.0)
    copy = compat.copy_distribution(original, Subclass, {"loc": 3.0})
    assert type(copy) is Subclass
    assert (copy.mean, copy.variance, original.mean) == (3, 4, 1)


def test_find_distribution_classes():
    classes = compat.find_distribution_classes("LeftTruncatedDistribution", "Undefined")
    assert set(classes) == {type(dist.TruncatedNormal(low=0.0))}


def test_is_censored():
    assert compat.is_censored(dist.RightCensoredDistribution(dist.Normal(), True))
    assert not compat.is_censored(dist.Normal())


@requires_hurdles
def test_is_discrete_hurdle():
    assert compat.is_discrete_hurdle(HURDLES[0](dist.Poisson(1.0), 0.5))
    assert not compat.is_discrete_hurdle(HURDLES[0](dist.LogNormal(), 0.5))


@pytest.mark.parametrize("is_enabled", [False, True])
def test_get_validation_flag(is_enabled):
    with numpyro.validation_enabled(is_enabled):
        assert compat.get_validation_flag() is is_enabled


def test_set_validation_flag():
    with numpyro.validation_enabled(True):
        with pytest.raises(ValueError, match="invalid scale"):
            dist.Normal(0.0, -1.0)
        compat.set_validation_flag([])  # any object that is false
        assert dist.Normal(0.0, -1.0).scale == -1


def test_support_override():
    class BoundedExponential(compat.SupportOverride, dist.Exponential):
        def check_support(self, value):
            return super().check_support(value) & (value < 2)

    distribution = BoundedExponential(1.0, validate_args=True)
    assert distribution.log_prob(1.0) == -1
    assert distribution.log_prob(3.0) == -np.inf


@requires_hurdles
def test_hurdle_override(key):
    class ConstantHurdle(compat.HurdleOverride, HURDLES[0]):
        def compute_log_positive_mass(self):
            return -5.0

        def sample_positive(self, key, sample_shape):
            return jnp.full(sample_shape, 7)

    distribution = ConstantHurdle(dist.Poisson(1.0), 0.0)
    assert distribution.sample(key) == 7
    assert distribution.log_prob(1) == pytest.approx(-1 + 5)
