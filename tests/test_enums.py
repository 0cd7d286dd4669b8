import pytest

import distops
from distops.enums import as_member, as_reduction

MEMBERS = {
    distops.ReduceOperation: (0, "SUM PROD MAX MIN AVG NONE"),
    distops.ElementWiseOperation: (
        0,
        "SUM PROD MAX MIN SUB DIV POW FLOOR_DIV AND OR XOR EQUAL GREATER LESS",
    ),
    distops.MatrixOperation: (0, "NONE TRANSPOSE VECTOR"),
    distops.CollectiveOperation: (
        0,
        "ALL_REDUCE ALL_GATHER BROADCAST REDUCE REDUCE_SCATTER ALL_TO_ALL GATHER SCATTER",
    ),
    distops.ReduceExtremeOperation: (1, "ARGMIN ARGMAX MIN MAX"),
}
ENUMS = [*MEMBERS, distops.DataType, distops.UnaryOperation, distops.ActivationType]


def test_names_and_numbers():
    for enum, (first, names) in MEMBERS.items():
        assert [(int(each), each.name) for each in enum] == list(enumerate(names.split(), first))


@pytest.mark.parametrize("enum", ENUMS)
def test_every_spelling_gives_the_member(enum):
    for member in enum:
        assert getattr(enum, f"k{member.name}") is member
        for spelling in (member, int(member), member.name, member.name.lower(), f"k{member.name}"):
            assert as_member(enum, spelling, "op") is member


@pytest.mark.parametrize("enum", ENUMS)
def test_other_values_are_refused_with_the_choices(enum):
    for value in (*(other(1) for other in ENUMS if other is not enum), True, 1.0, None):
        with pytest.raises(TypeError, match=enum.__name__):
            as_member(enum, value, "op")
    for value in ("", "unheard of", -1, 99):
        with pytest.raises(ValueError, match=f"op is {value!r}.*{enum(1).name.lower()}"):
            as_member(enum, value, "op")


def test_mean_is_avg_and_none_is_no_reduction():
    assert as_reduction("Mean") is distops.ReduceOperation.AVG
    with pytest.raises(ValueError, match="NONE"):
        as_reduction("none")
