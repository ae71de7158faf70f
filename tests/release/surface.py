"""Describes what programs can rely on in whichever embedps is imported.

A surface maps each name to its facts. A fact that starts with "(" is a list of parameters.
"""

import contextlib
import dataclasses
import dis
import importlib
import inspect
import io
import itertools
import pkgutil
import sys
import typing
from unittest import mock

import typer.main
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

import embedps
import embedps.v1
from embedps_server import cli

MODULES = (
    "embedps",
    "embedps.init",
    "embedps.optim",
    "embedps.schema",
    "embedps.testing",
    "embedps.torch",
    "embedps_server",
)
# Their constructors take private objects.
MADE_BY_EMBEDPS = {"Client", "Table", "Features", "Lookup", "FeatureLookup", "Prefetched"}
PROTOCOL_METHODS = {
    f"__{name}__"
    for group in (
        ("enter", "exit", "call", "bool", "eq", "hash", "getattr"),
        ("len", "iter", "contains", "getitem", "setitem", "delitem"),
        ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg"),
    )
    for name in group
}


def python_surface():
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    classes = {value: name for name, value in public.items() if inspect.isclass(value)}
    surface = {"embedps.__version__": [type(embedps.__version__).__name__]}
    for name, value in public.items():
        if inspect.isclass(value):
            surface[name] = _class_facts(value, classes)
            surface |= {f"{name}.{member}": facts for member, facts in _members(value)}
        elif inspect.ismodule(value):
            surface[name] = ["module"]
        elif inspect.isfunction(value):
            surface[name] = [_parameters(value)]
        elif isinstance(value, embedps.schema.Field):
            leaves = zip(value.field_names(), value.field_types(), strict=True)
            surface[name] = [
                f"{type(value).__name__} of {', '.join(f'{kind} {leaf}' for leaf, kind in leaves)}"
            ]
        else:
            surface[name] = [repr(value)]
    return surface


def _is_ours(cls):
    return cls.__module__.startswith("embedps")


def _class_facts(cls, public_classes):
    facts = ["class"]
    if cls.__name__ not in MADE_BY_EMBEDPS and inspect.isfunction(cls.__init__):
        facts.append(_parameters(cls.__init__, skip=1))
    for base in cls.__mro__[1:]:
        if base in public_classes:
            facts.append(f"extends {public_classes[base]}")
        elif not _is_ours(base) and base not in (object, BaseException):
            facts.append(f"extends {base.__name__}")
    if issubclass(cls, embedps.Error):
        facts.append(f"status {cls.status.name}")
    return facts


def _members(cls):
    declared, assigned = set(), set()
    for base in filter(_is_ours, cls.__mro__):
        declared |= {*vars(base), *inspect.get_annotations(base)}
        for method in filter(inspect.isfunction, vars(base).values()):
            assigned |= _assigned_to_self(method)
    for name in sorted(declared | assigned):
        member = inspect.getattr_static(cls, name, None)
        if name in PROTOCOL_METHODS and member is not None:
            yield name, ["method"]
        elif name.startswith("_"):
            continue
        elif inspect.isfunction(member):
            yield name, [_parameters(member, skip=1)]
        elif isinstance(member, classmethod | staticmethod):
            yield name, ["on the class", _parameters(getattr(cls, name))]
        else:
            settable = member.fset if isinstance(member, property) else name in assigned
            yield name, ["attribute", "settable"] if settable else ["attribute"]


def _assigned_to_self(method):
    return {
        step.argval
        for before, step in itertools.pairwise(dis.get_instructions(method))
        if step.opname == "STORE_ATTR" and before.argrepr.endswith("self")
    }


def _parameters(function, skip=0):
    parameters = [
        each.replace(annotation=each.empty, default=_default(each.default))
        for each in list(inspect.signature(function).parameters.values())[skip:]
    ]
    return str(inspect.Signature(parameters))


class _Source(str):
    __repr__ = str.__str__


def _default(value):
    if dataclasses.is_dataclass(value):
        # Only what differs from the class's own defaults, since the class may gain fields.
        fields = [
            each.name for each in dataclasses.fields(value) if getattr(value, each.name) != each.default
        ]
        return _Source(f"{type(value).__name__}({', '.join(f'{n}={getattr(value, n)!r}' for n in fields)})")
    return _Source("...") if repr(value) == "<factory>" else value


def psctl_surface():
    surface = dict(_command_entries("psctl", typer.main.get_command(cli.app)))
    public = [getattr(embedps, name) for name in embedps.__all__]
    errors = [each for each in public if inspect.isclass(each) and issubclass(each, embedps.Error)]
    for error in (*errors, OSError, KeyboardInterrupt):
        surface[f"exit code after {error.__name__}"] = [str(_exit_code_after(error))]
    surface["exit code after an unknown flag"] = [str(_exit_code("status", "--no-such-flag"))]
    for flag in ("-h", "--help", "--version"):
        surface[f"exit code after {flag}"] = [str(_exit_code(flag))]
    return surface


def _command_entries(path, command):
    yield path, ["command"]
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, argument in enumerate(arguments, 1):
        yield f"{path} <{position}>", _input_facts(argument)
    for option in command.params:
        if option not in arguments:
            for flag in option.opts:
                yield f"{path} {flag}", _input_facts(option)
            for flag in option.secondary_opts:
                yield f"{path} {flag}", [*_input_facts(option), f"opposite of {option.opts[0]}"]
    for name, child in getattr(command, "commands", {}).items():
        yield from _command_entries(f"{path} {name}", child)


def _input_facts(parameter):
    kind = parameter.type_descriptor.annotation
    if typing.get_origin(kind) is typing.Literal:
        facts = [f"takes {choice}" for choice in typing.get_args(kind)]
    elif typing.get_origin(kind) is list:
        facts = [f"takes {typing.get_args(kind)[0].__name__}", "repeats"]
    else:
        facts = ["switch" if kind is bool else f"takes {kind.__name__}"]
    facts += ["required"] if parameter.required else [f"default {parameter.default}"]
    variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
    return facts + [f"reads {variable}" for variable in variables]


def _exit_code_after(error):
    def fail():
        raise error("a message")

    with mock.patch.object(cli.app, "registered_commands", []):
        cli.app.command()(fail)
        return _exit_code("fail")


def _exit_code(*arguments):
    printed = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["psctl", *arguments]),
        # Typer installs its own.
        mock.patch.object(sys, "excepthook"),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            return stop.code
    return 0


def proto_surface():
    surface = {}
    for found in pkgutil.iter_modules(embedps.v1.__path__):
        if found.name.endswith("_pb2"):
            module = importlib.import_module(f"embedps.v1.{found.name}")
            surface |= _type_entries(module, module.DESCRIPTOR.message_types_by_name, module.DESCRIPTOR)
            surface |= _service_entries(module)
    return surface


def _type_entries(module, messages, scope):
    for enum in scope.enum_types_by_name.values():
        yield enum.full_name, [f"enum in {module.__name__}"]
        for value in enum.values:
            yield f"{enum.full_name}.{value.name}", [str(value.number)]
    for message in messages.values():
        yield message.full_name, [f"message in {module.__name__}"]
        for field in message.fields:
            yield field.full_name, [_field_fact(field)]
        yield from _type_entries(module, message.nested_types_by_name, message)


def _field_fact(field):
    named = field.message_type or field.enum_type
    kind = named.full_name if named else FieldDescriptorProto.Type.Name(field.type)[5:].lower()
    label = "repeated " if field.is_repeated else "optional " if field.has_presence else ""
    # `optional` is itself a oneof, named with an underscore.
    oneof = field.containing_oneof
    choice = f" in oneof {oneof.name}" if oneof and not oneof.name.startswith("_") else ""
    return f"{label}{kind} = {field.number}{choice}"


def _service_entries(module):
    stubs = importlib.import_module(f"{module.__name__}_grpc")
    for name, service in module.DESCRIPTOR.services_by_name.items():
        made = (f"{name}Stub", f"{name}Servicer", f"add_{name}Servicer_to_server")
        yield service.full_name, [f"{stubs.__name__}.{each}" for each in made if hasattr(stubs, each)]
        for method in service.methods:
            request = "stream " * method.client_streaming + method.input_type.full_name
            reply = "stream " * method.server_streaming + method.output_type.full_name
            yield method.full_name, [f"rpc {request} -> {reply}"]


SURFACES = {"python": python_surface, "psctl": psctl_surface, "protos": proto_surface}
