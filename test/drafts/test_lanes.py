from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.host.cpu.drafting.lanes import Lanes

CAPACITY, DRAFTS = 24, 3


def read(lanes, owner, tokens, running=()):
    lane, start, fed = lanes.feed_for(owner, tokens, {owner, *running})
    assert start == len(lane.tokens)
    lane.tokens += fed
    return lane, fed


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 9), st.booleans()), max_size=60))
def test_lane_holds_its_requests_first_token_and_end_whatever_came_before(steps):
    lanes = Lanes(2, CAPACITY, DRAFTS, keeps_first=True)
    texts = {owner: [100 + owner % 2] for owner in range(4)}
    for owner, count, starts_anew in steps:
        text = texts[owner] = texts[owner][: 1 if starts_anew and count == 1 else None]
        text += [(len(text) + index) % 7 for index in range(count)]
        lane, fed = read(lanes, str(owner), text)
        assert fed
        assert lane.tokens[0] == text[0]
        assert lane.tokens[1:] == text[len(text) - len(lane.tokens) + 1 :]
        assert len(lane.tokens) + DRAFTS <= CAPACITY
        lane.tokens += [99] * (count % DRAFTS)  # These drafts are rejected.


def test_next_turn_of_a_chat_reads_only_what_is_new():
    lanes = Lanes(2, CAPACITY, DRAFTS, keeps_first=True)
    read(lanes, "other", [1, 9, 9, 9])
    read(lanes, "first", [1, 2, 3, 4], ["other"])
    assert read(lanes, "second", [1, 2, 3, 4, 5, 6])[1] == [5, 6]


def test_long_reply_costs_the_draft_about_two_tokens_a_step():
    lanes = Lanes(1, CAPACITY, DRAFTS, keeps_first=True)
    fed = sum(len(read(lanes, "a", list(range(length)))[1]) for length in range(2, 1002))
    assert 1000 <= fed < 2200
