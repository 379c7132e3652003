import json
import logging
import re
import tracemalloc
from math import inf, nan
from pathlib import Path

import attrs
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from trialog import Config, ConfigError
from trialog._cli import main
from trialog._core.config.parsing import recorded, unparse
from trialog._store import config as reading
from trialog._store.config import MAX_FILE_BYTES, as_config, parse_value
from trialog_wire.codec import pack, same_bits, unpack

BASE = "entrypoint: model:Trial\nsearcher: {max_length: 5}\n"
VALUES = {"entrypoint": "model:Trial", "searcher": {"max_length": 5}}
FULL = """\
name: café
entrypoint: model:Trial
hyperparameters:
  lr: 1e-3  # A comment.
  note: |
    two
    lines
searcher:
  max_length: {epochs: 2}
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="mnist.yaml", overrides=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Config.load(path, overrides)

    return write_and_load


def data(text):
    return f"{BASE}data:\n  x: {text}\n"


def alias_bomb(level):
    lines = [f"  a{i}: &a{i} {level(', '.join([f'*a{i - 1}'] * 9))}" for i in range(1, 25)]
    return "\n".join([f"{BASE}data:", "  a0: &a0 {k: 1}", *lines])


def alias_chain(length):
    links = [f"  a{i}: &a{i} [*a{i - 1}]" for i in range(1, length)]
    return "\n".join([f"{BASE}data:", "  a0: &a0 []", *links])


BAD_YAML = {
    "a typo": (BASE + "sheduling_unit: 3", r"'sheduling_unit'.* nearest known key is scheduling_u"),
    "a typo in a section": (BASE + "recovery: {hang_timout: 3}", r"is recovery\.hang_timeout"),
    "a key outside its section": (BASE + "threads: 3", r"is resources\.threads"),
    "a dotted key": (BASE + "resources.threads: 3", "nested keys"),
    "text for a number": (BASE + "max_restarts: many", "max_restarts must be a whole .*'many'"),
    "a quoted number": (BASE + "max_restarts: '3'", "max_restarts must be a whole"),
    "a fraction": (BASE + "scheduling_unit: 2.5", "scheduling_unit must be a whole"),
    "a boolean for a number": (BASE + "scheduling_unit: true", "scheduling_unit must be a whole"),
    "zero": (BASE + "resources: {threads: 0}", r"resources\.threads must be .* at least 1"),
    "NaN seconds": (BASE + "recovery: {hang_timeout: .nan}", "hang_timeout must be 0 or more"),
    "text for a boolean": (BASE + "perform_initial_validation: 'no'", "true or false, not 'no'"),
    "an unknown choice": (BASE + "checkpoint_policy: last", "one of best, all, none, not 'last'"),
    "a path with no root": (BASE + "state: {exclude: [self.cache]}", "such as trial.cache.*self"),
    "a whole root": (BASE + "state: {exclude: trial}", r"state\.exclude must hold paths"),
    "an open bracket": (BASE + "state: {exclude: 'trial.a[0'}", r"state\.exclude must hold paths"),
    "a number for a path": (BASE + "state: {exclude: [3]}", r"state\.exclude must be a list"),
    "a value for a section": (BASE + "recovery: 5", "recovery must be a mapping"),
    "a list of hyperparameters": (BASE + "hyperparameters: [1]", "hyperparameters must be a map"),
    "two mistakes": (BASE + "scheduling_unit: x\nmax_restarts: -1", "(?s)scheduling_u.*max_rest"),
    "a doubled key": (BASE + "name: a\nname: b", "line 4: .*'name' is given twice. Keep one"),
    "a doubled key beside a merge": (data("{<<: {a: 1}, b: 2, b: 3}"), "'b' is given twice"),
    "no entrypoint": ("searcher: {max_length: 5}", "entrypoint is missing"),
    "no class": ("entrypoint: train\nsearcher: {max_length: 5}", r"path/file\.py:Class"),
    "no length": ("entrypoint: a:B", r"searcher\.max_length is missing"),
    "a length of zero": ("entrypoint: a:B\nsearcher: {max_length: 0}", "max_length is 0"),
    "records of no size": (BASE + "min_validation_period: {records: 9}", "global_batch_size is mi"),
    "a search": ("entrypoint: a:B\nsearcher: {name: grid}", "'grid'.* one trial"),
    "a search space": (
        BASE + "hyperparameters: {a: {lr: {type: log, minval: -3}}}",
        r"hyperparameters\.a\.lr is a search space",
    ),
    "an empty file": ("", "is empty"),
    "only comments": ("# entrypoint: a:B\n", "is empty"),
    "a list": ("- a\n", "is not a mapping"),
    "a tab": (BASE + "data:\n\tx: 1", r"line 4: .*\\t"),
    "an open quote": (data("'a\n\n\n"), "quoted scalar.*from line 4"),
    "two documents": (f"{BASE}---\n{BASE}", "line 3: expected a single document"),
    "Latin-1": ((BASE + "name: café\n").encode("latin-1"), "UTF-8"),
    "a Python object": (data("!!python/name:os.getcwd"), "line 4: .*python/name"),
    "a tag with no value": (data("!!int ''"), "not valid YAML"),
    "an escape beyond Unicode": (data(r'"\U99999999"'), "not valid YAML"),
    "a set": (data("!!set {a}"), r"data\.x is of type set"),
    "a huge number": (data(2**64), r"data\.x does not fit in 64 bits"),
    "a huge file": (BASE + "#" * MAX_FILE_BYTES, "over 1 MiB"),
    "deep nesting": (data("\n    " + "- " * 100_000), "over 32 levels"),
    "deep nesting through aliases": (alias_chain(40), "over 32 levels"),
    "an alias of itself": (data("&a [*a]"), "over 32 levels"),
    "an alias bomb": (alias_bomb("[{}]".format), "over 100,000 values"),
    "a merge bomb": (alias_bomb("{{<<: [{}]}}".format), "over 100,000 values"),
    "a bomb of text": (data(f"[&a {'a' * 2000}{', *a' * 600}]"), "1,048,576 characters"),
}
BAD_JSON = {
    "a doubled key": ('{"name": "a", "name": "b"}', "'name' is given twice"),
    "a missing value": ('{\n"name": }', "line 2"),
    "an empty file": (" \n", "is empty"),
    "deep nesting": ("[" * 200_000, "over 32 levels"),
    "many values": (json.dumps(VALUES | {"data": {"x": [0] * 100_000}}), "over 100,000 values"),
}


@pytest.mark.parametrize(("content", "message"), BAD_YAML.values(), ids=BAD_YAML)
def test_bad_yaml_is_refused_with_the_file_and_the_cause(load, content, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load(content)
    assert "mnist.yaml" in str(raised.value)


@pytest.mark.parametrize(("content", "message"), BAD_JSON.values(), ids=BAD_JSON)
def test_bad_json_is_refused_with_the_file_and_the_cause(load, content, message):
    with pytest.raises(ConfigError, match=rf"mnist\.json.*{message}"):
        load(content, "mnist.json")


@pytest.mark.parametrize("name", ["missing.yaml", "."])
def test_a_path_that_is_not_a_file_is_named(tmp_path, name):
    with pytest.raises(ConfigError, match=re.escape(f"Cannot read the config {tmp_path / name}")):
        Config.load(tmp_path / name)


def test_a_huge_file_is_not_read_to_its_end(tmp_path):
    with (tmp_path / "weights.yaml").open("wb") as file:
        file.truncate(1 << 28)
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match="over 1 MiB"):
            Config.load(tmp_path / "weights.yaml")
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_FILE_BYTES
    finally:
        tracemalloc.stop()


TOO_MANY = {
    "a flow list": f"[{'0, ' * 100_001}]",
    "a block list": "\n  - 0" * 100_001,
    "a flow mapping": "{" + ", ".join(f"k{i}: 0" for i in range(50_001)) + "}",
    "a block mapping": "".join(f"\n    k{i}: 0" for i in range(50_001)),
    "a list and its alias": f"[&a [{'0, ' * 60_000}], *a]",
}


@pytest.fixture
def no_slow_reader(monkeypatch):
    monkeypatch.setattr(reading, "YAML", lambda **_: pytest.fail("ruamel.yaml was asked"))


@pytest.mark.parametrize("form", TOO_MANY)
def test_too_many_values_are_refused_before_they_are_read(load, no_slow_reader, form):
    with pytest.raises(ConfigError, match=r"mnist\.yaml holds over 100,000 values"):
        load(data(TOO_MANY[form]))


def test_values_are_counted_across_all_the_set_options(no_slow_reader):
    options = [f"--set=data.{name}=[{'0,' * 60_000}]" for name in "ab"]
    result = CliRunner().invoke(main, ["fork", "old", "new", *options])
    assert result.exit_code == 2
    assert "--set holds over 100,000 values" in result.stderr


def test_the_quick_count_stops_at_the_same_value_as_the_reader(monkeypatch):
    text = "[&a {k: [1, 2], j: }, *a, {<<: *a}, &b 'x, y', *b, [k: 1]]  # [1, 2]"
    monkeypatch.setattr(reading, "MAX_ITEMS", reading._count_values(text))
    parse_value(text, "--set")
    monkeypatch.setattr(reading, "MAX_ITEMS", reading.MAX_ITEMS - 1)
    with pytest.raises(ConfigError, match="holds over"):
        parse_value(text, "--set")


@pytest.mark.parametrize(
    ("text", "value"),
    [("'" + "0, " * 100_001 + "'", "0, " * 100_001), ("[:a, no, 010]", [":a", "no", 10])],
    ids=["commas in a text", "what only YAML 1.2 reads so"],
)
def test_a_long_config_reads_as_a_short_one_does(load, text, value):
    assert load(data(text) + "#" * 20_000).data == {"x": value}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(load, encoding, newline):
    config = load(FULL.replace("\n", newline).encode(encoding))
    assert (config.name, config.hyperparameters) == ("café", {"lr": 0.001, "note": "two\nlines\n"})
    as_json = json.dumps(config.to_dict(), indent=1, ensure_ascii=False)
    assert load(as_json.replace("\n", newline).encode(encoding), "mnist.json") == config


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1E+3", 1000.0),
        ("1.0e3", 1000.0),
        ('"1e-3"', "1e-3"),
        ("1_000", 1000),
        ("010", 10),
        ("no", "no"),
        ("1:30", "1:30"),
        ("2024-01-31", "2024-01-31"),
        ("=", "="),
        ("[-.inf, null, true]", [-inf, None, True]),
        ("{1: a}", {1: "a"}),
        ("[&a {k: 1, j: 2}, {<<: *a, j: 3}]", [{"k": 1, "j": 2}, {"k": 1, "j": 3}]),
    ],
)
def test_a_value_has_one_type_in_a_file_in_an_override_and_on_resuming(load, text, value):
    overridden = load(BASE, overrides={"data.x": parse_value(text, "--set")})
    for config in (load(data(text)), overridden):
        assert same_bits(config.data["x"], value)
        assert same_bits(recorded(unpack(pack(unparse(config)))).data["x"], value)


def test_defaults_are_filled_in_and_an_empty_key_takes_its_default(load, tmp_path):
    config = load(BASE + "name:\nhyperparameters:\nrecovery:\n")
    assert config == load(BASE)
    assert (config.name, config.root) == ("mnist", tmp_path.resolve())
    assert config.to_dict()["recovery"]["checkpoint_interval"] == "auto"
    assert Config.from_dict(config.to_dict(), tmp_path) == config


def test_keys_for_a_cluster_are_ignored_with_one_notice(load, caplog):
    cluster = "environment: {image: x}\nlabels: [a]\nresources: {shm_size: 1}\n"
    with caplog.at_level(logging.WARNING, "trialog"):
        assert load(BASE + cluster, overrides={"searcher.name": "single"}) == load(BASE)
    [notice] = caplog.messages
    assert all(key in notice for key in ("environment", "labels", "shm_size", "searcher.name"))


def test_a_constant_reads_as_its_value_to_an_override_too(load):
    content = BASE + "hyperparameters: {sgd: {type: const, val: {lr: 1, momentum: 2}}}"
    assert load(content).hyperparameters == {"sgd": {"lr": 1, "momentum": 2}}
    overridden = load(content, overrides={"hyperparameters.sgd.lr": 3})
    assert overridden.hyperparameters == {"sgd": {"lr": 3, "momentum": 2}}


def test_an_override_of_a_length_replaces_its_unit(load):
    config = load(FULL, overrides={"searcher.max_length.batches": 7})
    assert config.to_dict()["searcher"]["max_length"] == {"batches": 7}


def test_an_override_of_an_alias_leaves_its_anchor_alone(load):
    config = load(data("&a {k: 1}\n  y: *a"), overrides={"data.y.k": 2})
    assert config.data == {"x": {"k": 1}, "y": {"k": 2}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_restart": 1}, "nearest known key is max_restarts"),
        ({"entrypoint.file": 1}, "entrypoint is a single value"),
        ({"data.x": object()}, r"data\.x is of type object"),
    ],
)
def test_a_bad_override_is_refused_by_name(overrides, message):
    with pytest.raises(ConfigError, match=message):
        Config.from_dict(VALUES, overrides=overrides)


@pytest.fixture(params=["path", "dict"])
def unchecked(request, tmp_path):
    def give(values):
        (tmp_path / "c.json").write_text(json.dumps(values))
        return tmp_path / "c.json" if request.param == "path" else values

    return give


@pytest.mark.parametrize(
    ("values", "overrides"),
    [
        ({}, {"entrypoint": "a:B", "searcher.max_length": 5}),
        (VALUES | {"max_restarts": "many"}, {"max_restarts": 1}),
        (VALUES | {"data": {"x": 2**64}}, {"data.x": 1}),
        (
            VALUES | {"hyperparameters": {"a": {"type": "int", "minval": 1}}},
            {"hyperparameters.a": 1},
        ),
    ],
    ids=["missing", "of the wrong type", "unstorable", "a search space"],
)
def test_an_override_mends_a_config_before_it_is_checked(unchecked, values, overrides):
    with pytest.raises(ConfigError):
        as_config(unchecked(values))
    assert as_config(unchecked(values), overrides).searcher.max_length.count == 5


def test_a_class_overrides_the_entrypoint_and_stays_until_that_changes(unchecked):
    class Local:
        pass

    for config in (unchecked(VALUES), as_config(unchecked(VALUES))):
        with_class = as_config(config, {"entrypoint": Local})
        assert with_class.entrypoint.endswith("<locals>.Local")
        later = as_config(with_class, {"max_restarts": 1})
        assert later._pickled_class == with_class._pickled_class is not None
        assert (later.root, later.name) == (as_config(config).root, as_config(config).name)
        assert as_config(later, {"entrypoint": "a:B"})._pickled_class is None


@pytest.mark.parametrize(
    ("recovery", "overrides", "is_set"),
    [
        (None, {"max_restarts": 1}, False),
        ({"checkpoint_interval": None}, {"recovery.hang_timeout": 1}, False),
        ({"checkpoint_interval": 600}, {"max_restarts": 1}, True),
        ({}, {"recovery.checkpoint_interval": 0}, True),
        ({}, {"recovery": {"checkpoint_interval": 600}}, True),
        ({"checkpoint_interval": 5}, {"recovery": {}}, False),
        ({"checkpoint_interval": 5}, {"recovery.checkpoint_interval": None}, False),
    ],
)
def test_a_config_knows_whether_it_was_given_an_interval(unchecked, recovery, overrides, is_set):
    given = unchecked(VALUES | {"recovery": recovery})
    for config in (given, as_config(given)):
        assert as_config(config, overrides)._sets_interval is is_set


def test_an_override_keeps_an_interval_that_was_put_in_with_evolve():
    config = as_config(VALUES)
    config = attrs.evolve(config, recovery=attrs.evolve(config.recovery, checkpoint_interval=5))
    assert as_config(config, {"max_restarts": 1}).recovery.checkpoint_interval == 5


def test_overrides_that_are_no_mapping_are_refused(unchecked):
    for config in (unchecked(VALUES), as_config(VALUES)):
        with pytest.raises(ConfigError, match="Give a dict of dotted keys"):
            as_config(config, "max_restarts=1")


def test_a_config_shares_nothing_with_the_dict_it_came_from():
    values = VALUES | {"data": {"sizes": [1], "file": Path("a.csv")}}
    config = Config.from_dict(values, overrides={"data.more": 1})
    values["data"]["sizes"].append(2)
    assert config.data == {"sizes": [1], "file": "a.csv", "more": 1}
    assert "more" not in values["data"]


def dotted(values, prefix=""):
    for key, value in values.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")


KEYS = sorted(dotted(Config.from_dict(VALUES).to_dict()))
ODD_VALUES = [None, True, -1, 0, 2**63, 1e3, 0.5, nan, inf, "", [[]], {1: 1}, {"epochs": inf}]


@pytest.mark.parametrize("value", ODD_VALUES, ids=repr)
def test_any_value_of_any_key_is_refused_or_reads_back_from_the_log(value):
    for key in KEYS:
        try:
            values = Config.from_dict(VALUES, overrides={key: value}).to_dict()
        except ConfigError:
            continue
        assert same_bits(unparse(recorded(unpack(pack(values)))), values)


PIECES = [
    *"[]{},:?'\"|>#%=_.\\\n\t 1e",
    "- ",
    ": ",
    "&a ",
    "*a",
    "<<: ",
    "---",
    "0x",
    "!!int ",
    "!",
]


@given(st.randoms(use_true_random=True))
def test_any_text_is_a_value_or_an_error_that_names_its_source(random):
    for _ in range(12):
        try:
            parse_value("".join(random.choices(PIECES, k=random.randrange(8))), "--set x")
        except ConfigError as error:
            assert str(error).startswith("--set x")
