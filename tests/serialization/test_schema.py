import dataclasses
import importlib
import pkgutil

import pytest

import unsmear
from unsmear.serialization.records import restore_value, to_record
from unsmear.serialization.schema import RECORD_KEYS
from unsmear.stream.normalization import Normalization


def find_dataclasses():
    for module in pkgutil.walk_packages(unsmear.__path__, "unsmear."):
        if module.name.split(".")[1] in ("detectors", "equalizers", "models", "receiver", "stream"):
            members = vars(importlib.import_module(module.name)).values()
            yield from (member for member in members if isinstance(member, type) and dataclasses.is_dataclass(member))


@pytest.mark.parametrize("name", RECORD_KEYS)
def test_schema_has_one_key_for_each_field(name):
    (cls,) = {cls for cls in find_dataclasses() if cls.__name__ == name}
    schema_fields = [field for base in cls.__mro__[:-1] for field in RECORD_KEYS[base.__name__].values()]
    assert sorted(schema_fields) == sorted(field.name for field in dataclasses.fields(cls) if field.init)


@dataclasses.dataclass(frozen=True)
class UserNormalization(Normalization):
    extra: int = 7


def test_user_fields_are_saved_by_name_and_take_their_defaults_if_missing():
    record = to_record(UserNormalization(extra=3))
    assert record.pop("extra") == 3
    assert restore_value(UserNormalization, record, "scale").extra == 7
    del record["gain"]
    with pytest.raises(unsmear.InputError, match="scale has no key 'gain'"):
        restore_value(UserNormalization, record, "scale")
