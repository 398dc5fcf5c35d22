from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.host.cpu.drafting.ngram import guess_next

DOCUMENT = list(range(100, 140))


def test_nothing_is_guessed_without_a_match_of_three():
    assert guess_next(DOCUMENT, 11, 1) == []
    assert guess_next([*DOCUMENT, 7, 105, 106], 11, 1) == []
    assert guess_next([5], 11, 1) == []


def test_longer_matches_earn_longer_guesses_up_to_the_limit():
    guesses = [guess_next([*DOCUMENT, 7, *DOCUMENT[:length]], 6, 1) for length in (3, 4, 5, 6, 20)]
    assert guesses == [[103], [104, 105, 106], DOCUMENT[5:10], DOCUMENT[6:12], DOCUMENT[20:26]]


def test_large_batch_needs_a_longer_match():
    assert guess_next([*DOCUMENT, 7, *DOCUMENT[:6]], 11, 16) == []
    assert guess_next([*DOCUMENT, 7, *DOCUMENT[:7]], 11, 16) == [107]


def test_longest_match_beats_the_latest():
    assert guess_next([1, 2, 3, 4, 50, 9, 2, 3, 4, 60, 1, 2, 3, 4], 1 + 2, 1)[0] == 50


def test_short_period_is_continued():
    assert guess_next([1, 2] * 8, 5, 1) == [1, 2, 1, 2, 1]


def test_bytes_that_match_across_token_borders_are_no_match():
    assert guess_next([1 << 8, 2 << 8, 3 << 8, 0, 9, 1, 2, 3], 5, 1) == []


@given(st.lists(st.sampled_from([0, 1, 256, 257]), min_size=1, max_size=60), st.integers(1, 12))
def test_guess_follows_an_earlier_copy_of_the_last_three_tokens(tokens, most):
    guess = guess_next(tokens, most, 1)
    ends = [end for end in range(3, len(tokens)) if tokens[end - 3 : end] == tokens[-3:]]
    assert len(guess) <= most
    assert bool(guess) == bool(ends)
    assert not guess or any((tokens + guess)[end : end + len(guess)] == guess for end in ends)
