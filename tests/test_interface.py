"""What the public functions have in common."""

import inspect

import jaxrobust as jrb


def test_shared_arguments_come_in_one_order_and_a_key_is_given_by_name():
    order = ["attack", "grid", "model", "oracle", "surrogates", "threat", "x", "y"]
    for function in filter(inspect.isfunction, (getattr(jrb, name) for name in jrb.__all__)):
        parameters = inspect.signature(function).parameters.values()
        leading = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY and p.name in order]
        assert leading == sorted(leading, key=order.index)
        assert all(p.kind == p.KEYWORD_ONLY for p in parameters if p.name == "key")
