"""Hypothesis strategies that damage a valid sample in a few places."""

import copy

from hypothesis import strategies as st

NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 4, 8, 33, 2**31, 2**63, 10**400, 0.5, 1e300, 4.0])
LEAVES = st.one_of(
    st.none(), st.booleans(), NUMBERS, st.integers(), st.floats(), st.text(max_size=8)
)
VALUES = LEAVES | st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


@st.composite
def damaged_json(draw, sample, words=("",)):
    """`words` are keys and values that the parser knows, and the sample may lack."""
    sample = copy.deepcopy(sample)
    known = st.sampled_from(words)
    for _ in range(draw(st.integers(1, 3))):
        if not (places := list(_places(sample))):
            break
        place = st.integers(0, len(places) - 1).map(places.__getitem__)
        grafts = place.map(lambda other: copy.deepcopy(other[0][other[1]]))
        (parent, key) = draw(place)
        change = draw(st.sampled_from(["set", "add", "drop"]))
        if change == "drop":
            del parent[key]
        elif change == "add" and isinstance(parent, list):
            parent.insert(key, draw(VALUES | grafts))
        else:
            parent[draw(known) if change == "add" else key] = draw(VALUES | grafts | known)
    return sample


@st.composite
def damaged_bytes(draw, sample, pieces=(b"",), within=None):
    """Overwrites, inserts or removes bytes among the first `within`, or cuts the end off."""
    data = bytearray(sample)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, min(within or len(data), len(data))))
        new = draw(st.binary(min_size=1, max_size=4) | st.sampled_from(pieces))
        data[start : start + draw(st.sampled_from([len(new)] * 6 + [0, 5, len(data)]))] = new
    return bytes(data)
