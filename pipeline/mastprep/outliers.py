"""Lists of signals that count as absent in certain shots."""

from collections.abc import Iterable
from pathlib import Path

import yaml

from tokacore.errors import UserError, unknown
from tokacore.files import CONFIGS, read_text, read_toml

Outliers = dict[str, frozenset[int]]  # signal -> shots


def paper_outliers() -> Outliers:
    return {name: frozenset(shots) for name, shots in read_toml(CONFIGS / "paper-outliers.toml").items()}


def read_outliers(path: Path, signals: Iterable[str], *, strict: bool = True) -> Outliers:
    """YAML that maps a shot number to signal names. Unless `strict`, some may lie outside `signals`."""
    try:
        root = yaml.compose(read_text(path), yaml.BaseLoader)  # as nodes, so that a repeated shot loses nothing
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    form = "each line must be a shot and its signals, as in `30421: [summary-ip]`"
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} is no outlier list: {form}")
    shots: dict[str, set[int]] = {name: set() for name in signals}
    strangers = []
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        names = [item.value for item in value.value] if isinstance(value, yaml.SequenceNode) else [value.value]
        if not str(key.value).isdecimal() or not all(isinstance(name, str) for name in names):
            raise UserError(f"{where}: {form}")
        for name in filter(None, names):
            if name in shots:
                shots[name].add(int(key.value))
            else:
                strangers.append((where, name))
    if strangers and (strict or not any(shots.values())):
        raise UserError(f"{strangers[0][0]}: {unknown('signal', strangers[0][1], shots)}")
    return {name: frozenset(listed) for name, listed in shots.items() if listed}
