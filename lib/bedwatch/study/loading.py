"""Loading and validating a study from a preset or YAML file, with `--set` overrides."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from bedwatch.errors import BedwatchError
from bedwatch.package import CONF
from bedwatch.storage.paths import is_url
from bedwatch.study.section import format_unknown_name
from bedwatch.study.settings import Study
from bedwatch.study.shorthands import build_outcome_defaults, expand_derived_variables

Tree = dict[str, Any]
MAX_YAML_BYTES, MAX_YAML_VALUES, MAX_YAML_DEPTH = 10 << 20, 500_000, 50
PLACEHOLDER = "TODO"
"""The value that `bedwatch init` writes for a setting that it cannot infer."""
_EXCLUSIVE_KEYS = {
    "alerts": {"sensitivity", "per_100_patient_days", "utility"},
    "split": {"test_share", "test_hospitals", "test_from", "folds"},
}
"""Mutually exclusive keys of each block. Setting one drops any inherited other."""


_OPTIONAL = "optional_columns"
"""The one list that extends an inherited one, so that a preset can gain optional columns."""


class _TextLoader(yaml.CSafeLoader):
    """Loads scalars as strings for pydantic to convert: plain YAML reads hospital 007 as 7, and NO as false."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
        if first  # an empty value is not null, so `cim:` removes nothing
    }


def load_study(name_or_path: str | Path, overrides: Sequence[str] = ()) -> Study:
    """Load a preset or a YAML file. `overrides` are `KEY=VALUE`, as for `--set`. Raises BedwatchError if invalid."""
    tree = _resolve_extends({"extends": str(name_or_path)}, "studies", Path())
    for override in overrides:
        _apply_override(override, tree)
    _resolve_files(tree, Path())
    tree.setdefault("name", Path(name_or_path).stem)
    tree.setdefault("drug_classes", read_yaml(CONF / "drug_classes.yaml"))
    tree["variables"] = _merge_trees(load_default_variables(), tree.get("variables") or {})
    tree["drug_routes"] = _merge_trees(read_yaml(CONF / "drug_routes.yaml"), tree.get("drug_routes") or {})
    derived_names = _expand_shorthands(tree)
    if placeholders := list(_find_placeholders(tree)):
        raise BedwatchError(f"study {name_or_path}: decide what is marked {PLACEHOLDER}: {', '.join(placeholders)}")
    for block, keys in _EXCLUSIVE_KEYS.items():
        if len(set_keys := _get_set_keys(tree.get(block), keys)) > 1:
            raise BedwatchError(f"study {name_or_path}: in {block}: choose one of {' and '.join(sorted(set_keys))}")
    try:
        return Study.model_validate(tree)
    except ValidationError as error:
        detail = error.errors()[0]
        location = list(map(str, detail["loc"]))
        if location[:1] == ["variables"] and derived_names.intersection(location[1:2]):
            location = ["derived_variables", location[1], *(part for part in location[2:] if part != "derived")]
        key_path = ".".join(location)
        message = detail["msg"].removeprefix("Value error, ")
        raise BedwatchError(f"study {name_or_path}: {f'in {key_path}: ' if key_path else ''}{message}") from None


def _expand_shorthands(tree: Tree) -> set[str]:
    """Change `tree` in place, and return the names of its derived variables."""
    variables = tree["variables"] if isinstance(tree["variables"], dict) else {}
    changes = expand_derived_variables(tree.pop("derived_variables", None) or {}, variables)
    tree["variables"] = _merge_trees(variables, changes) if changes else tree["variables"]
    if isinstance(outcomes := tree.get("outcomes"), dict):
        defaults = build_outcome_defaults(tree, read_yaml(CONF / "outcome_definitions.yaml"))
        tree["outcomes"] = {name: _merge_trees(defaults.get(name), rule) for name, rule in outcomes.items()}
    return set(changes)


def load_default_variables() -> Tree:
    return _merge_trees(read_yaml(CONF / "variables.yaml"), read_yaml(CONF / "codes.yaml"))


def _find_placeholders(tree: Any, key_path: str = "") -> Iterator[str]:
    if tree == PLACEHOLDER:
        yield key_path[1:]
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield from _find_placeholders(value, f"{key_path}.{key}")


def read_yaml(path: Path) -> Tree:
    if not path.is_file():
        raise BedwatchError(f"no such file: {path}")
    if (size := path.stat().st_size) > MAX_YAML_BYTES:
        raise BedwatchError(f"{path} has {size:,} bytes; the limit for a YAML file is {MAX_YAML_BYTES >> 20} MiB")
    tree = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(tree, dict):
        raise BedwatchError(f"{path} must contain a mapping of `key: value` lines")
    return tree


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        _validate_yaml_size(text, source)
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        raise BedwatchError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def _validate_yaml_size(text: str | bytes, source: str) -> None:
    """Raise BedwatchError if the document, with its aliases expanded, exceeds MAX_YAML_VALUES or MAX_YAML_DEPTH."""
    value_count = 0
    open_collections: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    depths = [0]  # of the deepest child so far, for the document and each open collection
    anchor_depths: dict[str | None, int] = {}
    for event in yaml.parse(text, _TextLoader):
        match event:
            case yaml.CollectionStartEvent(anchor=anchor):
                open_collections.append((anchor, value_count))
                anchor_sizes[anchor] = MAX_YAML_VALUES  # an alias inside its own anchor expands without end
                depths.append(0)
                value_count += 1
            case yaml.CollectionEndEvent():
                anchor, start_count = open_collections.pop()
                anchor_sizes[anchor], anchor_depths[anchor] = value_count - start_count, depths.pop() + 1
                depths[-1] = max(depths[-1], anchor_depths[anchor])
            case yaml.AliasEvent(anchor=anchor):
                value_count += anchor_sizes.get(anchor, 1)
                depths[-1] = max(depths[-1], anchor_depths.get(anchor, 0))
            case yaml.ScalarEvent():
                value_count += 1
        if value_count > MAX_YAML_VALUES:
            raise BedwatchError(f"{source} has over {MAX_YAML_VALUES:,} values with its aliases expanded, the limit")
        if len(open_collections) + depths[-1] > MAX_YAML_DEPTH:
            raise BedwatchError(f"{source} is nested over {MAX_YAML_DEPTH} levels deep, the limit")


def _resolve_extends(tree: Tree, preset_type: str, directory: Path, visited: tuple[Path, ...] = ()) -> Tree:
    """Merge `tree` over the preset in conf/`preset_type`, or the file, that its `extends` names."""
    if (base := tree.get("extends")) is None:
        return tree
    presets = {path.stem: path for path in (CONF / preset_type).glob("*.yaml")}
    path = presets.get(str(base), directory / str(base)).resolve()
    if not path.is_file() and not path.suffix:
        raise BedwatchError(format_unknown_name("preset", str(base), presets))
    if path in visited:
        raise BedwatchError(f"{path} extends itself")
    parent = read_yaml(path)
    _resolve_files(parent, path.parent)
    child = {key: value for key, value in tree.items() if key != "extends"}
    return _merge_trees(_resolve_extends(parent, preset_type, path.parent, (*visited, path)), child)


def _resolve_files(tree: Tree, directory: Path) -> None:
    """Resolve the paths in `tree`, in place, against `directory`: that of the YAML file that contains them."""
    if isinstance(tree.get("data"), str) and not is_url(tree["data"]):
        tree["data"] = (directory / Path(tree["data"]).expanduser()).resolve()
    if isinstance(tree.get("drug_classes"), str):
        tree["drug_classes"] = read_yaml(directory / tree["drug_classes"])
    if isinstance(sources := tree.get("sources"), dict):
        for name, source in sources.items():
            if isinstance(source, dict):
                sources[name] = _resolve_extends(source, "sources", directory)
                _resolve_files(sources[name], directory)
    for table in tables.values() if isinstance(tables := tree.get("tables"), dict) else ():
        if isinstance(table, dict) and isinstance(table.get("codes"), dict):
            table["codes"] = _resolve_extends(table["codes"], "code_sets", directory)


def _merge_trees(base: Any, overlay: Any) -> Any:
    """Merge mappings recursively. In `overlay`, null removes an inherited key and any other value replaces it."""
    if not (isinstance(base, dict) and isinstance(overlay, dict)):
        return overlay
    for block, keys in _EXCLUSIVE_KEYS.items():
        if isinstance(base.get(block), dict) and (set_keys := _get_set_keys(overlay.get(block), keys)):
            dropped = keys - set_keys | {"test_fold"}  # it qualifies the inherited rule
            base = base | {block: {key: value for key, value in base[block].items() if key not in dropped}}
    merged = base | {key: _merge_trees(base.get(key), value) for key, value in overlay.items()}
    if isinstance(inherited := base.get(_OPTIONAL), list) and isinstance(overlay.get(_OPTIONAL), list):
        merged[_OPTIONAL] = overlay[_OPTIONAL] + [name for name in inherited if name not in overlay[_OPTIONAL]]
    return {key: value for key, value in merged.items() if not (value is None and key in base)}


def _get_set_keys(block: Any, keys: set[str]) -> set[str]:
    return {key for key in keys if block.get(key) is not None} if isinstance(block, dict) else set()


def _apply_override(override: str, tree: Tree) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise BedwatchError(f"--set takes key=value, not '{override}'")
    # Spark's property names contain dots.
    path = key.split(".", 2) if key.startswith("spark.conf.") else key.split(".")
    change = _parse_yaml(text, f"--set {key}")
    for part in reversed(path):
        change = {part: change}
    changed = _merge_trees(tree, change)
    tree.clear()
    tree.update(changed)
