"""An interpreter that replaces selected equations of a traced program."""

from collections.abc import Callable, Sequence

import jax
from jax import Array

from jaxcheck._src.compat.jaxpr import (
    Atom,
    ClosedJaxpr,
    Jaxpr,
    Literal,
    bind_equation,
    collect_primitives,
    to_shape_dtype,
)
from jaxcheck._src.core.types import PyTree

# A function that computes an equation's outputs, and the operands to call it with.
Substitution = tuple[Callable[..., PyTree], Sequence[Atom]]

# Returns the substitutions for a program, by equation index.
RewriteRule = Callable[[Jaxpr], dict[int, Substitution]]

# For each higher-order primitive, the parameters that contain its nested programs.
_BODY_PARAMS = {
    "scan": ("jaxpr",),
    "while": ("body_jaxpr", "cond_jaxpr"),
    "cond": ("branches",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_linear_solve": ("jaxprs",),
}


def call_rewritten[T](
    rule: RewriteRule, primitive_names: frozenset[str], fn: Callable[..., T], *args: PyTree
) -> T:
    """Compute `fn(*args)`, with the equations that `rule` selects replaced.

    A nested call, loop or branch is rewritten only if it contains one of `primitive_names`.
    """

    def needs_rewrite(closed_jaxpr: ClosedJaxpr) -> bool:
        return not primitive_names.isdisjoint(collect_primitives(closed_jaxpr.jaxpr))

    def rewrite_body(body: ClosedJaxpr) -> ClosedJaxpr:
        return retrace_body(body, evaluate_jaxpr) if needs_rewrite(body) else body

    def evaluate_jaxpr(closed_jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
        jaxpr = closed_jaxpr.jaxpr
        substitutions = rule(jaxpr)
        input_vars = [*jaxpr.constvars, *jaxpr.invars]
        environment = dict(zip(input_vars, [*closed_jaxpr.consts, *args], strict=True))

        def read_value(atom: Atom) -> Array:
            return atom.val if isinstance(atom, Literal) else environment[atom]

        for index, eqn in enumerate(jaxpr.eqns):
            replacement, input_atoms = substitutions.get(index, (None, eqn.invars))
            operands = [read_value(atom) for atom in input_atoms]
            if replacement is not None:
                outputs = jax.tree.leaves(replacement(*operands))
            elif eqn.primitive.name == "jit" and needs_rewrite(eqn.params["jaxpr"]):
                outputs = evaluate_jaxpr(eqn.params["jaxpr"], *operands)
            else:
                body_params = _BODY_PARAMS.get(eqn.primitive.name, ())
                bodies = {name: eqn.params[name] for name in body_params}
                result = bind_equation(eqn, operands, **jax.tree.map(rewrite_body, bodies))
                outputs = result if eqn.primitive.multiple_results else [result]
            environment.update(zip(eqn.outvars, outputs, strict=True))
        return [read_value(atom) for atom in jaxpr.outvars]

    closed_jaxpr, output_shapes = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*args)
    outputs = evaluate_jaxpr(closed_jaxpr, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)


def retrace_body(body: ClosedJaxpr, evaluate: Callable[..., list[Array]]) -> ClosedJaxpr:
    """Trace `evaluate(body, *args)` as a replacement for the body of a loop or a branch.

    A body cannot gain arguments, so `body` itself is returned if the new trace has constants.
    """
    input_types = map(to_shape_dtype, body.in_avals)
    new_body = jax.make_jaxpr(lambda *xs: evaluate(body, *xs))(*input_types)
    return body if new_body.consts else new_body
