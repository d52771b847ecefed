"""A small authorization server on loopback, which records what it is asked."""

import base64
import hashlib
import json
import secrets
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import h11
import jwt
import trio
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

CLIENT_ID, CLIENT_SECRET = "reporter", "s3cret: 100%+"


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


def public_pem(key):
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(serialization.Encoding.PEM, form)


def private_pem(key):
    form = serialization.PrivateFormat.PKCS8
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())


def public_jwk(key):
    return ECAlgorithm.to_jwk(key.public_key(), as_dict=True)


def base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def sha256(text):
    return base64url(hashlib.sha256(text.encode()).digest())


def thumbprint(jwk):
    return sha256(json.dumps(jwk, sort_keys=True, separators=(",", ":")))


def present(claims):
    return {name: value for name, value in claims.items() if value is not None}


def proof(key, method, url, token, header=(), **changes):
    claims = {"jti": secrets.token_hex(), "htm": method, "htu": url, "iat": int(time.time())}
    claims = present(claims | {"ath": sha256(token)} | changes)
    return jwt.encode(
        claims, key, "ES256", {"typ": "dpop+jwt", "jwk": public_jwk(key), **dict(header)}
    )


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


async def _read_message(stream, connection):
    head, body = None, b""
    while not isinstance(event := connection.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            connection.receive_data(await stream.receive_some())
        elif isinstance(event, h11.Data):
            body += event.data
        elif isinstance(event, h11.ConnectionClosed):
            raise trio.BrokenResourceError
        else:
            head = event
            if getattr(head, "status_code", None) == 101:
                break
    return head, {name.decode(): value.decode() for name, value in head.headers}, body


async def http(method, url, headers=(), body=b"", *, length=None):
    """One plain request to a loopback port. `headers` is a list, so that a name can repeat."""
    parts = urlsplit(url)
    fields = [("host", parts.netloc), ("content-length", str(length or len(body))), *headers]
    target = url.partition(parts.netloc)[2] or "/"
    connection = h11.Connection(h11.CLIENT)
    async with await trio.open_tcp_stream("127.0.0.1", parts.port) as stream:
        await stream.send_all(
            connection.send(h11.Request(method=method, target=target, headers=fields)) + body
        )
        head, headers, body = await _read_message(stream, connection)
    return Reply(head.status_code, headers, body)


class Site:
    """Answers each path in `routes` with `(status, JSON or bytes, headers)`, or a function's."""

    def __init__(self):
        self.routes = {}
        self.requests = []

    async def start(self, nursery, tls=None):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{listener.socket.getsockname()[1]}"
        listener = trio.SSLListener(listener, tls, https_compatible=True) if tls else listener
        await nursery.start(trio.serve_listeners, self._handle, [listener])
        return self

    def count(self, path):
        return sum(requested == path for requested, _, _ in self.requests)

    async def _handle(self, stream):
        try:
            head, headers, body = await _read_message(stream, h11.Connection(h11.SERVER))
            path = head.target.decode()
            self.requests.append((path, headers, body))
            route = self.routes.get(path, (404, {}, {}))
            status, content, extra = await route(headers, body) if callable(route) else route
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            fields = {"content-type": "application/json", "content-length": len(content), **extra}
            lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
            await stream.send_all(
                f"HTTP/1.1 {status} \r\n{lines}connection: close\r\n\r\n".encode() + content
            )
        except (trio.BrokenResourceError, h11.RemoteProtocolError):
            pass


class Provider(Site):
    """Its issuer has a path, and it rotates refresh tokens."""

    AUDIENCE = "urn:example:notes"

    async def start(self, nursery, tls=None):
        await super().start(nursery, tls)
        self.issuer = f"{self.url}/tenant"
        self.keys = {"first": new_key()}
        self.lifetime = 3600
        self.withheld = set()
        self.dpop_nonce = None
        self.before_answering = trio.lowlevel.checkpoint
        self.sign_ins, self.grants, self.revoked = [], [], set()
        self.clients = {CLIENT_ID: CLIENT_SECRET}
        self.client_key = new_key()
        self.codes, self.refresh_tokens, self.issued = {}, {}, []
        self.metadata = {
            "issuer": self.issuer,
            "authorization_endpoint": f"{self.url}/authorize?tenant=1",
            "token_endpoint": f"{self.url}/tenant/token",
            "registration_endpoint": f"{self.url}/register",
            "introspection_endpoint": f"{self.url}/introspect",
            "jwks_uri": f"{self.url}/keys",
            "code_challenge_methods_supported": ["S256"],
            "authorization_response_iss_parameter_supported": True,
        }
        self.routes = {
            "/tenant/.well-known/openid-configuration": (200, self.metadata, {}),
            "/keys": self._keys,
            "/register": self._register,
            "/tenant/token": self._token,
            "/introspect": self._introspect,
        }
        return self

    def claims(self, **changes):
        claims = {
            "iss": self.issuer,
            "aud": self.AUDIENCE,
            "sub": "user-1",
            "jti": secrets.token_hex(4),
        }
        return present(claims | {"exp": time.time() + self.lifetime} | changes)

    def token(self, **changes):
        """An access token. A claim that is `None` is left out."""
        key_id, key = list(self.keys.items())[-1]
        return jwt.encode(self.claims(**changes), key, "ES256", {"kid": key_id})

    @property
    def grant_types(self):
        return [grant["grant_type"].rpartition(":")[2] for grant in self.grants]

    def approve(self, url, **changes):
        """Where the browser is sent once the person has agreed."""
        query = dict(parse_qsl(urlsplit(url).query))
        self.sign_ins.append(query)
        self.codes[code := secrets.token_hex()] = query
        answer = present({"code": code, "state": query["state"], "iss": self.issuer} | changes)
        return f"{query['redirect_uri']}?{urlencode(answer)}"

    async def browser(self, url):
        await http("GET", self.approve(url))

    async def _keys(self, headers, body):
        keys = [public_jwk(key) | {"kid": key_id} for key_id, key in self.keys.items()]
        return 200, {"keys": [{"kty": "oct", "k": "c2VjcmV0"}, "junk", *keys]}, {}

    async def _register(self, headers, body):
        self.clients[client_id := secrets.token_hex(4)] = None
        return 201, json.loads(body) | {"client_id": client_id}, {}

    async def _introspect(self, headers, body):
        token = dict(parse_qsl(body.decode()))["token"]
        if self._client(headers, {}) != CLIENT_ID:
            return 401, {"error": "invalid_client"}, {}
        if token in self.revoked or token.count(".") != 2:
            return 200, {"active": False}, {}
        return 200, {"active": True, "token": token, **unverified(token)}, {}

    def _client(self, headers, form):
        client_id, secret = form.get("client_id"), form.get("client_secret")
        if basic := headers.get("authorization"):
            client_id, secret = map(unquote, base64.b64decode(basic[6:]).decode().split(":"))
        if assertion := form.get("client_assertion"):
            key = self.client_key.public_key()
            return jwt.decode(assertion, key, ["ES256"], audience=self.issuer)["sub"]
        return client_id if self.clients.get(client_id, False) == secret else None

    async def _token(self, headers, body):
        form = dict(parse_qsl(body.decode()))
        client_id, kind, binding = self._client(headers, form), form["grant_type"], None
        if "dpop" in headers:
            if unverified(headers["dpop"]).get("nonce") != self.dpop_nonce:
                return 400, {"error": "use_dpop_nonce"}, {"dpop-nonce": self.dpop_nonce}
            binding = {"jkt": thumbprint(jwt.get_unverified_header(headers["dpop"])["jwk"])}
        self.grants.append(form)
        if client_id is None and not kind.endswith("jwt-bearer"):
            return 401, {"error": "invalid_client", "error_description": "Who?\x1b[2J"}, {}
        if kind == "authorization_code":
            asked = self.codes.pop(form["code"])
            assert sha256(form["code_verifier"]) == asked["code_challenge"]
            assert (form["redirect_uri"], form["resource"]) == (
                asked["redirect_uri"],
                asked["resource"],
            )
        elif kind == "refresh_token":
            asked = self.refresh_tokens.pop(form["refresh_token"], None)
            if asked is None or asked["binding"] != binding:
                return 400, {"error": "invalid_grant"}, {}
        else:
            asked = form
        scope = " ".join(set(asked.get("scope", "").split()) - self.withheld)
        self.issued.append(self.token(scope=scope, client_id=client_id, cnf=binding))
        answer = {
            "access_token": self.issued[-1],
            "token_type": "dpop" if binding else "bearer",
            "expires_in": str(self.lifetime),
        }
        if kind in ("authorization_code", "refresh_token"):
            answer["refresh_token"] = secrets.token_hex()
            self.refresh_tokens[answer["refresh_token"]] = asked | {"binding": binding}
        await self.before_answering()
        return 200, answer, {}


def unverified(token):
    return jwt.decode(token, options={"verify_signature": False})
