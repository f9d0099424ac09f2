"""Show a public call's shared options in `help` and completion, and refuse misplaced ones."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from tilerank.errors import OptionError
from tilerank.pipelines.engine.options import RunOptions, SaveOptions

Function = TypeVar("Function", bound=Callable[..., Any])

_DEFAULTS = {"device": "auto", "tf32": False, "algorithm": "classical"}


def takes(*kinds: type) -> Callable[[Function], Function]:
    """Replace `**options`, in the signature and the docstring, by those that `kinds` describe."""
    described = "\n".join(inspect.cleandoc(kind.__doc__ or "") for kind in kinds)

    def decorate(function: Any) -> Any:
        own = [
            each.replace(annotation=each.empty)
            for each in inspect.signature(function).parameters.values()
            if each.kind != each.VAR_KEYWORD
        ]
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_DEFAULTS.get(name))
            for name in re.findall(r"(?m)^\w+$", described)
        ]
        function.__signature__ = inspect.Signature(own + shared)
        text = inspect.cleandoc(function.__doc__ or "")
        function.__doc__ = re.sub(r"(?m)^\*\*\w+(\n +.*)+", lambda _: described, text)
        return function

    return decorate


runs = takes(RunOptions)
saves = takes(SaveOptions, RunOptions)


def lazy_call(function: Function) -> Function:
    """For a call that runs no work, so that an option for running it would be ignored."""
    misplaced = RunOptions.__annotations__.keys() - inspect.signature(function).parameters.keys()

    @wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if keywords and (name := min(misplaced.intersection(keywords), default=None)):
            raise OptionError(
                f"{function.__name__}() is lazy: it computes nothing, so it takes no {name}=. Give "
                f"that to the call that does the work, as in .compute({name}=...) or "
                f".save(path, {name}=...)."
            )
        return function(*arguments, **keywords)

    return cast(Function, checked)
