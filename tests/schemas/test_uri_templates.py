"""A URI finds its template, and the handler gets the values that would expand to it."""

import json
from urllib.parse import quote

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_trio import RpcError, Server, connect


async def variables(a: str = "", b: str = "", items: list[str] | None = None, n: int = 0):
    return {name: value for name, value in locals().items() if value}


async def read(server, uri):
    async with connect(server) as client:
        try:
            return json.loads((await client.read_resource(uri)).contents[0].text)
        except RpcError as error:
            return error.code


async def matched(template, uri):
    server = Server("test")
    server.add_resource(template, variables)
    return await read(server, uri)


@pytest.mark.parametrize(
    ("template", "uri", "values"),
    [
        ("x://{a}", "x://1%20+%2f%2541", {"a": "1 +/%41"}),
        ("x://{n}", "x://42", {"n": 42}),
        ("x://{a}.json", "x://p.q.json", {"a": "p.q"}),
        ("x://{a}2{b}", "x://p2q%20r", {"a": "p", "b": "q r"}),
        ("x://{a,b}", "x://p,q", {"a": "p", "b": "q"}),
        ("x://{+a}/{b}", "x://p/q/r", {"a": "p/q", "b": "r"}),
        ("file://{+a}", "file:///tmp/p", {"a": "/tmp/p"}),
        ("x://{a}{.b}", "x://p.q.r", {"a": "p.q", "b": "r"}),
        ("x://{a}{.b}", "x://p", {"a": "p"}),
        ("x://h{/a,b}", "x://h/p", {"a": "p"}),
        ("x://h{/items*}/end", "x://h/p/q%2Fr/end", {"items": ["p", "q/r"]}),
        ("x://h{;a,b}", "x://h;b=q", {"b": "q"}),
        ("x://h{;items*}", "x://h;items=p;items=q", {"items": ["p", "q"]}),
        ("x://{a}{#b}", "x://p#q/r", {"a": "p", "b": "q/r"}),
        ("x://h{?a,n}", "x://h", {}),
        ("x://h{?a,n}", "x://h?n=1&other=2&a=p+q%26", {"a": "p+q&", "n": 1}),
        ("x://{+a}{?items*}", "x://p/q?items=1&items=2", {"a": "p/q", "items": ["1", "2"]}),
        ("x://h?a={a}{&b}", "x://h?b=q&a=p", {"a": "p", "b": "q"}),
        ("x://h{?a}{&b}", "x://h&b=q", {"b": "q"}),
        ("x://h{#a,b}", "x://h#p,q", {"a": "p", "b": "q"}),
        ("x://{+a}{#n,b}", "x://p,q", {"a": "p,q"}),
        ("x://h{.a}z", "x://hz", {}),
        ("x://{a:2}", "x://%C3%A9p", {"a": "ép"}),
        ("x://résumé/{a}", "x://résumé/é", {"a": "é"}),
        ("x://résumé/{a}", "x://r%c3%a9sum%C3%A9/p", {"a": "p"}),
        ("x://r%C3%A9sum%C3%A9 1", "x://résumé%201", {}),
    ],
)
async def test_values_are_matched_and_then_decoded_once(template, uri, values):
    assert await matched(template, uri) == values


@pytest.mark.parametrize(
    ("template", "uri"),
    [
        ("x://{a}", "x://"),
        ("x://{a}", "x://p/q"),
        ("x://{a}", "x://%FF"),
        ("x://{a:2}", "x://pqr"),
        ("x://{n}", "x://many"),
        ("x://{a}", "x://%2e%2E"),
        ("x://{a}", "x://..%2Fp"),
        ("x://{a}", "x://..%5Cp"),
        ("x://{a}", "x://%2Fp"),
        ("x://{a}", "x://C:%5Cp"),
        ("x://{a}", "x://p%00"),
        ("x://{+a}", "x://p/../../q"),
        ("x://{+a}", "x:///p"),
        ("x://h{/items*}", "x://h/p/../q"),
        ("x://h{?a}", "x://h?a=../p"),
        pytest.param("x://{+a}-{b}-{items}/end", "x://" + "-" * 60_000 + "/end/", id="ambiguous"),
        pytest.param("x://{a}", "x://" + "p" * 70_000, id="long"),
    ],
)
async def test_a_uri_that_does_not_fit_or_leaves_its_path_is_refused(template, uri):
    assert await matched(template, uri) == -32602


@pytest.mark.parametrize(
    "template",
    [
        *("x://{a", "x://a}", "x://{}", "x://{=a}", "x://{a}{b}", "x://{a}/{a}", "x:{?a}/p"),
        *("x://h?k=1{?a}", "x://h{&a}", "x://h#f{?a}", "x://h{?a}{/b}", "x://h{?a}{?b}"),
    ],
)
def test_a_malformed_template_fails_at_registration(template):
    with pytest.raises(ValueError, match="URI template"):
        Server("test").add_resource(template, variables)


async def test_the_most_specific_of_many_templates_wins():
    server = Server("test")
    templates = ["x://{+a}", "x://{a}", "x://{a}/{b}", *(f"x://{{a}}/t{n}" for n in range(100))]
    for template in templates:
        server.add_resource(template, lambda a, b="", name=template: [name], name="r")
    assert await read(server, "x://p") == ["x://{a}"]
    assert await read(server, "x://p/q/r") == ["x://{+a}"]
    assert await read(server, "x://p/t77") == ["x://{a}/t77"]
    server.remove_resource("x://{a}/t77")
    assert await read(server, "x://p/t77") == ["x://{a}/{b}"]


VALUE = st.text("p2é %+&=?#,;/-", max_size=6).map(lambda text: f"v{text}")
EXPANSIONS = {
    "x://{a}/{b}": "x://{}/{}",
    "x://{a,b}": "x://{},{}",
    "x://{+a}/end{/b}": "x://{}/end/{}",
    "x://h{.a}{;b}": "x://h.{};b={}",
    "x://h{?a}{#b}": "x://h?a={}#{}",
}


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.sampled_from(list(EXPANSIONS)), VALUE, VALUE)
def test_matching_undoes_expansion(template, a, b):
    uri = EXPANSIONS[template].format(quote(a, safe=""), quote(b, safe=""))
    assert trio.run(matched, template, uri) == {"a": a, "b": b}
