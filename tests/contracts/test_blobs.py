"""A Blob as a value: its JSON, its schema, and the models that `pull` writes for it."""

import copy
import json
import pickle
import runpy
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ValidationError

from handfast import Add, Blob, Context, Event, agent
from handfast.cli.pull import source_of
from handfast.contracts import compare
from handfast.contracts.blobs import LARGEST
from handfast.contracts.contract import EventSpec
from handfast.contracts.events import decode, encode
from handfast.contracts.exceptions import DeclarationError, InvalidEvent, NotFound, TooLarge, UsageError
from handfast.contracts.fields import with_fields
from handfast.contracts.references import file_name, references_in, with_inline_files
from handfast.contracts.schema import documents
from handfast.contracts.schema.json_schema import plain
from handfast.contracts.schema.outline import outline
from handfast.testing import context

from support.attachments import PDF, Read, Upload, stranger


class Page(BaseModel, str_to_upper=True, strict=True):
    scan: Blob
    number: int = 0


class Remark(BaseModel):
    name: str = ""


class Folder(Event, name="doc.folder"):
    cover: Blob | None = None
    pages: list[Page] = []
    extras: list[Blob] = []
    by_name: dict[str, Blob] = {}
    either: Remark | str | Blob = ""
    raw: bytes = b""
    anything: Any = None


def test_a_blob_is_a_small_immutable_value():
    assert json.loads(encode(Upload(document=Blob(b"abc", name="a.TXT"))))["document"] == {
        "kind": "handfast.blob",
        "name": "a.TXT",
        "content_type": "text/plain",
        "size": 3,
        "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    }
    assert str(PDF) == repr(PDF) == "Blob(name='claim.pdf', content_type='application/pdf', size=300000)"
    assert Blob(b"", name="no suffix").content_type == "application/octet-stream"
    assert len({Blob(b"a", "a"), Blob(bytearray(b"a"), "a"), Blob(b"a", "b"), Blob(b"a", "a", "text/csv")}) == 3
    with pytest.raises(AttributeError, match="cannot be changed"):
        PDF.name = "other"


async def test_copies_of_an_event_keep_the_bytes(tmp_path):
    (path := tmp_path / "report.docx").write_bytes(b"words")
    upload = Upload(document=Blob.from_path(path))
    path.unlink()
    assert upload.document.content_type.endswith("wordprocessingml.document")
    for again in (copy.deepcopy(upload), pickle.loads(pickle.dumps(upload)), Read(**upload.model_dump())):
        assert await again.document.read() == b"words"
    with pytest.raises(NotFound, match="only a reference"):
        await Upload.model_validate_json(upload.model_dump_json()).document.read()


def test_wrong_use_is_told_what_to_do(tmp_path):
    with (huge := tmp_path / "huge").open("wb") as file:
        file.truncate(LARGEST + 1)
    for wrong, error, advice in (
        (lambda: Blob("claim.pdf"), UsageError, "from_path"),
        (lambda: Blob(b"", name=""), UsageError, "1 to 255"),
        (lambda: Blob(b"", name="\ud800"), UsageError, "1 to 255"),
        (lambda: Blob(b"", content_type="text/html\r\nSet-Cookie: a"), UsageError, "not a content type"),
        (lambda: Blob.from_path(tmp_path / "absent"), UsageError, "cannot read"),
        (lambda: Blob.from_path(huge), TooLarge, "over the limit"),
        (lambda: Upload(document=b"bytes"), ValidationError, "Make one with Blob"),
        (lambda: encode(Folder(anything=[PDF])), InvalidEvent, "anything.0: is a Blob, and would arrive as a dict"),
        (lambda: Add("logo", default=PDF), DeclarationError, "@converter"),
    ):
        with pytest.raises(error, match=advice):
            wrong()


@pytest.mark.parametrize("raw", [b"", b"\xff"])
async def test_a_blob_may_stand_anywhere_in_an_event(raw):
    a, b, c, d = (Blob(letter.encode(), name=f"{letter}.txt") for letter in "abcd")
    folder = Folder(cover=a, pages=[Page(scan=b)], by_name={"x.y": c}, either=d, raw=raw)
    read = decode(Folder, data := encode(folder))
    assert read == folder
    assert [one.path for one in references_in(data)] == [
        ("cover",),
        ("pages", 0, "scan"),
        ("by_name", "x.y"),
        ("either",),
    ]
    assert [await one.read() for one in (read.cover, read.pages[0].scan, read.by_name["x.y"], read.either)] == [
        *(b"a", b"b", b"c", b"d")
    ]
    assert decode(Folder, encode(Folder(either=Remark(name="n")))).either == Remark(name="n")


def test_a_handler_is_tested_with_blobs_and_no_mesh():
    @agent(owner="a", emits=[Upload])
    def reader(upload: Upload, ctx: Context) -> Read:
        made = ctx.wait(ctx.once("make", lambda: Blob(b"made"), returns=Blob))
        ctx.emit(Upload(document=made))
        earlier = ctx.wait(ctx.get(Folder)).cover
        return Read(document=made, head=b"".join(ctx.wait(one.read())[:4] for one in (upload.document, made, earlier)))

    ctx = context(Folder(cover=Blob(b"old")))
    assert reader(Upload(document=PDF), ctx).head == b"%PDFmadeold"
    assert ctx.wait(ctx.emitted[0].document.read()) == b"made"


def test_the_gate_tells_a_blob_from_other_types():
    def model(annotation):
        return type("M", (BaseModel,), {"__annotations__": {"document": annotation}, "__module__": __name__})

    for writer, reader, verdict in (
        (Blob, Blob, "compatible"),
        (Blob, Blob | None, "compatible"),
        (list[Blob], list[Blob | str], "compatible"),
        (Blob | None, Blob, "breaking"),
        (bytes, Blob, "breaking"),
        (Blob, bytes, "breaking"),
        (Blob, str, "breaking"),
        (Remark, Blob, "breaking"),
    ):
        assert compare(model(writer), model(reader)).verdict == verdict, (writer, reader)
    assert compare(Upload, Read).verdict == "compatible"


def test_the_schema_says_what_a_blob_is_and_holds_none_of_our_code():
    spec = EventSpec.of(Upload)
    assert outline(spec.accepts)["document"] == "attachment"
    assert "x-validators" not in str(spec.accepts) + str(spec.emits)
    inline = {"document": {"kind": "handfast.blob", "name": "a", "base64": ""}}
    assert documents.problems(plain(spec.accepts), inline) == []
    assert documents.problems(plain(spec.accepts, uploads=False), inline) != []
    assert documents.problems(Upload.model_json_schema(), json.loads(encode(Upload(document=PDF)))) == []
    for wrong in ('"claim.pdf"', '{"name": "a", "base64": ""}'):
        [problem] = documents.refusals(spec.accepts, b'{"document": %s}' % wrong.encode())
        assert str(problem).startswith("document: must be an attachment. Upload a file")


def test_a_validator_can_limit_a_blob_without_reading_it():
    def only_pdf(blob):
        if blob.content_type != "application/pdf":
            raise ValueError("must be a PDF")
        return blob

    class Strict(Event, name="doc.uploaded"):
        document: Annotated[Blob, AfterValidator(only_pdf)]

    assert decode(Strict, encode(Strict(document=PDF))).document == PDF
    assert EventSpec.of(Strict).accepts["properties"]["document"]["x-blob"]
    with pytest.raises(InvalidEvent, match="document: Value error, must be a PDF"):
        decode(Strict, encode(Upload(document=stranger())))


async def test_pull_writes_blob_fields(tmp_path):
    for model, event in (
        (Upload, Upload(document=PDF)),
        (Folder, Folder(cover=PDF, pages=[Page(scan=PDF)], either=PDF)),
    ):
        (path := tmp_path / f"{model.__name__}.py").write_text(source := source_of([EventSpec.of(model)]))
        assert source.count("from handfast import") == 1
        assert "class Blob" not in source
        pulled = runpy.run_path(str(path))
        pulled[model.__name__].model_rebuild(_types_namespace=pulled)
        read = decode(pulled[model.__name__], encode(event))
        assert (read.document if model is Upload else read.pages[0].scan) == PDF
    assert read.cover == read.either == PDF


async def test_files_from_outside_become_references():
    inline = b'{"cover": {"kind": "handfast\\u002eblob", "name": "a.txt", "base64": "YW\\nJj"}, "anything": 1.50}'
    schema = EventSpec.of(Folder).accepts
    fields = [("extras", PDF), ("pages.0.scan", PDF), ("by_name.7", PDF), ("extras", PDF), ("either", "text")]
    data = with_fields(with_inline_files(inline, schema), fields, schema)
    folder = decode(Folder, data)
    assert b'"anything":1.50' in data
    assert (folder.extras, folder.by_name, folder.either) == ([PDF, PDF], {"7": PDF}, "text")
    assert (await folder.cover.read(), await folder.pages[0].scan.read()) == (b"abc", await PDF.read())
    for field, why in (("cover", "given twice"), ("cover.name", "already has a value"), ("pages.3.scan", "0 to 0")):
        with pytest.raises(InvalidEvent, match=why):
            with_fields(with_inline_files(inline, schema), [(field, PDF)], schema)
    for upload, why in (
        ('"base64": "%"', "cover.base64: is not base64"),
        ('"base64": 1', "cover.base64: is not base64"),
        ('"base64": "", "name": 1', "cover: the name"),
        ('"base64": "", "size": 1', "cover: has the key 'size'"),
    ):
        with pytest.raises(InvalidEvent, match=why):
            with_inline_files(b'{"cover": {"kind": "handfast.blob", %s}}' % upload.encode(), schema)


class Scanned(BaseModel):
    tag: Literal["scanned"]
    content: Blob


class Typed(BaseModel):
    tag: Literal["typed"]
    content: dict[str, Any]


class Tree(Event, name="doc.tree"):
    leaf: Scanned | Typed | None = None
    branches: list["Tree"] = []
    meta: dict[str, Any] = {}


def test_only_a_place_that_is_typed_as_a_blob_takes_a_file():
    schema, file = EventSpec.of(Tree).accepts, {"kind": "handfast.blob", "base64": "aGk="}
    data = json.dumps({"meta": file, "leaf": {"tag": "typed", "content": file}}).encode()
    assert with_inline_files(data, schema) is data
    deep = {"meta": file, "branches": [{"branches": [{"leaf": {"tag": "scanned", "content": file}}]}]}
    tree = decode(Tree, with_inline_files(json.dumps(deep).encode(), schema))
    assert tree.meta == file
    assert tree.branches[0].branches[0].leaf.content == Blob(b"hi")
    assert with_fields(b"{}", [("branches.0.branches.0.leaf.content", PDF)], schema).blobs == {PDF}
    with pytest.raises(InvalidEvent, match="meta.x: is not a Blob field"):
        with_fields(b"{}", [("meta.x", PDF)], schema)
    assert Add("meta", default=PDF.reference())


class Form(Event, name="doc.form", strict=True):
    amount: int = 0
    rate: float | None = 1
    exact: Decimal = Decimal(0)
    hold: bool = False
    level: Literal[1, 2, "3"] = 1
    day: date | None = None
    due: date | None
    text: str | None = None
    code: int | str = 0
    anything: Any = None
    pair: tuple[int, str] = (0, "")
    counts: list[int] = []
    files: Blob | list[Blob] | None = None


@pytest.mark.parametrize(
    ("field", "parts", "value"),
    [
        ("amount", ["12345678901234567890123"], 12345678901234567890123),
        ("amount", ["007"], 7),
        ("amount", [""], 0),
        ("rate", [".5"], 0.5),
        ("rate", [""], 1),
        ("exact", ["19.990"], Decimal("19.990")),
        ("hold", ["true"], True),
        ("hold", ["on"], True),
        ("level", ["2"], 2),
        ("level", ["3"], "3"),
        ("day", [""], None),
        ("day", ["2020-01-02"], date(2020, 1, 2)),
        ("text", [""], ""),
        ("text", ["true"], "true"),
        ("code", ["007"], "007"),
        ("anything", ["7"], "7"),
        ("pair", ["1", "2"], (1, "2")),
        ("counts", ["1", "", "2"], [1, 2]),
        ("files", [""], None),
        ("files", [PDF], PDF),
        ("files", [PDF, PDF], [PDF, PDF]),
    ],
)
def test_a_part_of_a_form_gets_the_type_of_its_field(field, parts, value):
    data = with_fields(b"{}", [("due", ""), *((field, part) for part in parts)], EventSpec.of(Form).accepts)
    assert repr(getattr(decode(Form, data), field)) == repr(value)


def test_a_text_part_that_is_given_twice_is_no_problem_of_an_attachment():
    with pytest.raises(InvalidEvent, match="amount: is given twice") as refusal:
        with_fields(b"{}", [("amount", "1"), ("amount", "2")], EventSpec.of(Form).accepts)
    assert refusal.value.problems[0].kind == "invalid"


def test_a_file_name_leads_nowhere_else():
    names = ["../../.bashrc", "C:\\x\\a.txt", "..", "-rf", "a\r\nb\u202e.pdf", "é" * 251 + ".pdf"]
    saved = [file_name(Blob(b"", name=name)) for name in names]
    assert saved == ["bashrc", "a.txt", "attachment", "rf", "a__b_.pdf", "é" * 98 + ".pdf"]
