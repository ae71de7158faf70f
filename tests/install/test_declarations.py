"""The two pyproject.toml files and the constraints repeat each other, and must agree."""

import re
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path
from sys import stdlib_module_names

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
WHOLE, CLIENT = (
    tomllib.loads((ROOT / name).read_text()) for name in ("pyproject.toml", "client/pyproject.toml")
)


def by_name(lines):
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {canonicalize_name(each.name): each.specifier for each in requirements}


def declared(config):
    extras = config["project"]["optional-dependencies"]
    return by_name([*config["project"]["dependencies"], *extras["torch"], *extras["lightning"]])


def listed(name):
    return by_name((ROOT / name).read_text().splitlines())


def bounds(specifiers, operator):
    return {
        name: Version(each.version)
        for name, specifier in specifiers.items()
        for each in specifier
        if each.operator == operator
    }


def test_the_client_asks_for_the_same_versions_as_the_whole():
    assert declared(CLIENT).items() <= declared(WHOLE).items()
    assert CLIENT["project"]["requires-python"] == WHOLE["project"]["requires-python"]


def test_both_take_their_version_from_one_file():
    whole, client = (config["tool"]["hatch"]["version"]["path"] for config in (WHOLE, CLIENT))
    assert (ROOT / whole).samefile(ROOT / "client" / client)


@pytest.mark.parametrize(
    ("config", "packages"),
    [(CLIENT, ["embedps"]), (WHOLE, ["embedps", "embedps_server"])],
    ids=["client", "whole"],
)
def test_what_is_declared_is_what_is_imported(config, packages):
    graph = grimp.build_graph(*packages, include_external_packages=True, cache_dir=None)
    imported = {module.partition(".")[0] for module in graph.modules} - stdlib_module_names - set(packages)
    # Numba brings the one llvmlite that it works with, and `google` is a namespace of many distributions.
    providers = packages_distributions() | {
        "llvmlite": ["numba"],
        "google": ["protobuf"],
        "lightning": ["lightning"],
    }
    assert {canonicalize_name(providers[module][0]) for module in imported} == declared(config).keys()


def test_the_tested_floors_are_the_declared_ones():
    floors = bounds(declared(WHOLE), ">=")
    assert floors.keys() == declared(WHOLE).keys()
    assert bounds(listed("constraints-floors.txt"), "==") == floors


def test_the_generator_is_no_newer_than_the_floor_of_grpcio():
    generator = bounds(listed("protos/generator.txt"), "==")["grpcio-tools"]
    assert generator <= bounds(declared(WHOLE), ">=")["grpcio"]


def test_the_generated_code_is_no_newer_than_the_floor_of_protobuf():
    generated = "".join(path.read_text() for path in ROOT.glob("client/embedps/v1/*.py"))
    stamps = map(Version, re.findall(r"Protobuf Python Version: (\S+)", generated))
    assert max(stamps) <= bounds(declared(WHOLE), ">=")["protobuf"]
