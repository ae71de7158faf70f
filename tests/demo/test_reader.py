import gzip

import numpy as np
import pytest

from embedps import InvalidArgument, hash_ids
from embedps_server.readers.ratings import read_ratings

ROWS = [(str(n % 5), str(100 + n), 0.5 + n % 9 / 2) for n in range(12)]
HEADER = "userId,movieId,rating,timestamp\n"


def lines(template, rows=ROWS):
    return "".join(template.format(u=user, i=item, r=score) + "\n" for user, item, score in rows)


CSV = HEADER + lines("{u},{i},{r},964982703")


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "ratings.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_ratings(path)[0]

    return read


def assert_holds(ratings, rows):
    users, items, scores = zip(*rows, strict=True)
    assert ratings.users.tolist() == hash_ids(users).tolist()
    assert ratings.items.tolist() == hash_ids(items).tolist()
    assert ratings.scores.tolist() == list(scores)


FORMS = {
    "ml-latest": CSV,
    "ml-100k": lines("{u}\t{i}\t{r:g}\t881250949"),
    "ml-1m": lines("{u}::{i}::{r:g}::978300760"),
    "no header": lines("{u},{i},{r}"),
    "ids as floats": lines("{u}.0,{i}.0,{r}"),
    "spaces": lines("{u} {i} {r}"),
    "windows": "\ufeff" + CSV.replace("\n", "\r\n").strip(),
    "decimal commas": "Nutzer;Film;Note\n" + lines("{u};{i};{r}").replace(".", ","),
    "quoted": '"user","item","rating"\n' + lines('"{u}","{i}","{r}"'),
    "padded": "user, item, rating\n" + lines(" {u}, {i}, {r} "),
    "blank rows": "\n" + CSV.replace("703\n", "703\n\n  \n,,,\n"),
    "title": "Ratings of March 2024,,,\nExported by me\n\n" + CSV,
    "reordered": "Rating,when,Item ID,user_id\n" + lines("{r},0,{i},{u}"),
    "pandas index": ",user,item,rating\n" + lines("7,{u},{i},{r}"),
    "more numbers": lines("{u},{i},{r},1,0,964982703"),
    "many numbers, named": "user,item,rating" + ",x" * 20 + "\n" + lines("{u},{i},{r}" + ",1" * 20),
    "Latin-1 header": ("Spectateur;\xc9pisode;Qualit\xe9\n" + lines("{u};{i};{r}")).encode("latin-1"),
    "one unknown name": "rating,user,recipe\n" + lines("{r},{u},{i}"),
    "reviews": "user,item,rating,text\n" + lines('{u},{i},{r},"good,\nor ""bad"""'),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_ratings(read, form):
    assert_holds(read(FORMS[form]), ROWS)


def test_ids_are_text(read):
    rows = [("zoë", "Heat, The", 4.0), ("007", "NA", 1.0), ("7", "18446744073709551617", -2.0)] * 4
    assert_holds(read(lines('{u},"{i}",{r}', rows)), rows)
    assert_holds(read(lines("{u}\t{i}\t{r}", rows)), rows)
    assert_holds(read(lines("{u}\t{i}\t{r}", rows).replace("ë", "e\u0308")), rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no ratings"),
        (HEADER, "at least 10 ratings, found 0"),
        (lines("{u},{i}"), "line 1: expected user, item and rating"),
        (CSV + "\n \n1,2,good,0\n", "line 16: .*'good'"),
        (CSV + "1,2,nan,0\n", "line 14: .*'nan'"),
        (CSV + '1,2,"1,234",0\n', "line 14: .*'1,234'"),
        (CSV + "1,2,,0\n", "line 14: the rating is missing"),
        (CSV + "Total,,33,\n", "line 14: the item is missing"),
        (CSV + "1,2\n", "line 14: expected 4 columns, got 2"),
        (CSV + '1,2,3,"0\n4,5,1,0\n', "line 14: a quote is never closed"),
        (CSV + CSV, "line 14: .*'rating'"),
        ("ann,heat,NA\n" + lines("{u},{i},{r}"), "line 1: .*'NA'"),
        ("ann,heat,#DIV/0!\n" + lines("{u},{i},{r}"), "line 1: .*DIV"),
        ("ann,heat,\n" + lines("{u},{i},{r}"), "line 1: the rating is missing"),
        ("a,b,c,rating\n" + lines("0,{u},{i},{r}"), "line 1: cannot tell which"),
        (CSV.encode("utf-16"), "UTF-8"),
        (gzip.compress(CSV.encode(), mtime=0), "unpack it"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InvalidArgument, match=f"ratings.txt: .*{message}"):
        read(content)


def test_ids_in_another_encoding_are_told_apart(read):
    names = ["zo\xeb", "zo\xe9", "zo", "zo?"] * 3
    ratings = read(lines("{u},{i},{r}", [(name, "1", 2.0) for name in names]).encode("latin-1"))
    assert len(set(ratings.users)) == 4
    assert ratings.users.tolist() == ratings.users[:4].tolist() * 3


@pytest.mark.parametrize("items", [4, 100, 20_000])
@pytest.mark.parametrize("unrated", ["99", "", "NA"])
@pytest.mark.parametrize("header", [None, "user,joke{}", "userId,{}", ",{}"])
def test_a_matrix_with_a_line_per_user_is_refused(read, items, unrated, header):
    rng = np.random.default_rng(0)
    cells = np.where(
        rng.random((20, items)) < 0.3, unrated, rng.uniform(-10, 10, (20, items)).round(2).astype(str)
    )
    rows = [",".join([str(user), *row]) for user, row in enumerate(cells)]
    if header:
        first, item = header.split(",")
        rows.insert(0, ",".join([first, *map(item.format, range(101, 101 + items))]))
    with pytest.raises(InvalidArgument, match="a matrix with a line per user"):
        read("\n".join(rows))


def test_a_matrix_is_refused_wherever_the_lines_that_are_judged_end(read):
    line = ",1" * 19 + ",NA\n"
    others = "".join(f"{user}{line}" for user in range(1000, 3000))
    for shift in range(1, len(line) + 5):
        with pytest.raises(InvalidArgument, match="a matrix with a line per user"):
            read("u" * shift + line + others)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidArgument, match="absent: No such file"):
        read_ratings(tmp_path / "absent")
