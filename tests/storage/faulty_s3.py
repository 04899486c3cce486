"""Loopback proxies between a client and the S3 mock, for fault injection, policies and TLS."""

import datetime
import http.client
import ipaddress
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from botocore.httpsession import URLLib3Session
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

HOST = "127.0.0.1"
ERROR_STATUSES = {"InternalError": 500, "SlowDown": 503, "AccessDenied": 403, "ExpiredToken": 400}


@dataclass
class MockResponse:
    """A response that the proxy sends instead of forwarding the request."""

    status: int
    body: str
    headers: dict = field(default_factory=dict)


def build_error_response(code, status=400, headers=None):
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return MockResponse(status, body, headers or {})


def parse_query(request):
    query = parse_qs(urlsplit(request.path).query, keep_blank_values=True)
    return {name: values[0] for name, values in query.items()}


@contextmanager
def faulty_s3(endpoint, inject_fault, certificate=None):
    """Yield the URL of a proxy that forwards requests to `endpoint`.

    `inject_fault(request)` can modify the request. It returns None, a MockResponse, a key of
    ERROR_STATUSES, "drop", "hang", or "cut" for a truncated body. `certificate` enables TLS.
    """
    stopped = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward_request(self):
            body = self.read_body()
            fault = inject_fault(self)
            self.close_connection = True
            if fault == "hang":
                stopped.wait()
            if fault in ("drop", "hang"):
                return
            if isinstance(fault, str) and fault in ERROR_STATUSES:
                fault = build_error_response(fault, ERROR_STATUSES[fault])
            if isinstance(fault, MockResponse):
                content = fault.body.encode()
                headers = [*fault.headers.items(), ("Content-Length", len(content))]
                self.send_content(fault.status, headers, content)
                return
            upstream = http.client.HTTPConnection(endpoint.removeprefix("http://"))
            hop_headers = ("Expect", "Transfer-Encoding")
            headers = {key: value for key, value in self.headers.items() if key not in hop_headers}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            content = response.read()
            upstream.close()
            if fault == "cut":
                content = content[: len(content) // 2]
            self.send_content(response.status, response.getheaders(), content)

        def read_body(self):
            if self.headers["Transfer-Encoding"] != "chunked":
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size))
                self.rfile.readline()
            self.rfile.readline()
            return b"".join(chunks)

        def send_content(self, status, headers, content):
            with suppress(OSError):
                self.send_response_only(status)
                for key, value in [*headers, ("Connection", "close")]:
                    self.send_header(key, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    with _run_server(Handler, certificate) as port:
        try:
            yield f"{'https' if certificate else 'http'}://{HOST}:{port}"
        finally:
            stopped.set()


@contextmanager
def run_connect_proxy(endpoint):
    """Yield the address of a proxy that tunnels only to `endpoint`, and its list of requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            requests.append(self)
            with socket.create_connection((HOST, urlsplit(endpoint).port)) as upstream:
                self.send_response_only(200)
                self.end_headers()
                sockets = (self.connection, upstream)
                threading.Thread(target=_relay_bytes, args=sockets, daemon=True).start()
                _relay_bytes(upstream, self.connection)

    with _run_server(Handler) as port:
        yield f"{HOST}:{port}", requests


def redirect_aws_hosts(monkeypatch, endpoint):
    """Let boto3 resolve AWS host names, but send every request to the loopback `endpoint`.

    Return the set that collects those host names.
    """
    hosts = set()
    send = URLLib3Session.send

    def send_to_endpoint(session, request):
        url = urlsplit(request.url)
        hosts.add(url.hostname)
        bucket = url.hostname.split(".")[0]
        request.url = f"{endpoint}/{bucket}{url.path}?{url.query}"
        return send(URLLib3Session(), request)

    monkeypatch.setattr(URLLib3Session, "send", send_to_endpoint)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    return hosts


def create_certificate(directory):
    """Write a self-signed loopback certificate with its key, and return the path."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Test CA")])
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))])
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path = directory / "private.pem"
    path.write_bytes(certificate.public_bytes(pem) + key_pem)
    return str(path)


@contextmanager
def _run_server(handler, certificate=None):
    with ThreadingHTTPServer((HOST, 0), handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _relay_bytes(source, target):
    with suppress(OSError):
        while content := source.recv(1 << 16):
            target.sendall(content)
