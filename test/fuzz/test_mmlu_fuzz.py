"""A damaged MMLU file gives whole questions, or a DataError."""

import contextlib

from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.evals.mmlu.files import LETTERS, DataError, read_questions
from support.mutations import damaged_bytes

TEXT = 'Title\nq,a,b,c,d,answer\n"Is it ""café""?",None,1,"2,5",0,A\r\n"Two\nlines",w,x,y,z,d\n'
SAMPLES = [
    TEXT.replace(",", delimiter).encode(encoding)
    for delimiter in ",;\t"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")
]
PIECES = [b'"', b",", b";", b"\r", b"\n", b"\0", b"\xff\xfe", b"\x81", b",,,,,", b"x" * 140_000]


@given(content=st.sampled_from(SAMPLES).flatmap(lambda sample: damaged_bytes(sample, PIECES)))
def test_damaged_file_is_refused_or_gives_whole_questions(scratch_file, content):
    scratch_file.write_bytes(content)
    with contextlib.suppress(DataError):
        questions = read_questions(scratch_file)
        assert questions
        assert all(len(q.options) == 4 and q.answer in LETTERS for q in questions)
        assert all(cell.strip() for q in questions for cell in (q.text, *q.options))
