"""SMTP, Slack and PagerDuty servers on loopback, which record what they receive."""

import email
import json
import ssl
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from email.policy import default as default_policy
from http.server import BaseHTTPRequestHandler, HTTPServer

import pagerduty
from aiosmtpd.controller import Controller
from stack.servers import HOST, find_free_port


@dataclass
class Inbox:
    emails: list = field(default_factory=list)
    slack: list = field(default_factory=list)
    pagerduty: list = field(default_factory=list)
    is_smtp_down: bool = False

    async def handle_DATA(self, server, session, envelope):
        if self.is_smtp_down:
            return "451 Try again later"
        self.emails.append(email.message_from_bytes(envelope.content, policy=default_policy))
        return "250 OK"

    def list_subjects(self):
        return [message["Subject"] for message in self.emails]


@contextmanager
def serve_json(requests, tls_context=None):
    """Yield the port of a server that appends each posted body to `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body)
            self.send_response(202 if tls_context else 200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() if tls_context else b"ok")

    with HTTPServer((HOST, 0), Handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


def create_tls_context(directory):
    """Create a self-signed certificate, because PagerDuty's client requires HTTPS."""
    arguments = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=mock"
    command = ["openssl", *arguments.split(), "-addext", f"subjectAltName=IP:{HOST}"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "cert.pem", directory / "key.pem")
    return context


@contextmanager
def serve_channels(monkeypatch, directory):
    """Point the connections smtp_default, slack and pagerduty at new servers."""
    inbox = Inbox()
    smtp = Controller(inbox, hostname=HOST, port=find_free_port(), server_hostname="mock")
    smtp.start()
    with (
        serve_json(inbox.slack) as slack_port,
        serve_json(inbox.pagerduty, create_tls_context(directory)) as pagerduty_port,
    ):
        options = "disable_ssl=true&disable_tls=true&from_email=airflow@example.com"
        monkeypatch.setenv("AIRFLOW_CONN_SMTP_DEFAULT", f"smtp://{HOST}:{smtp.port}?{options}")
        slack = {"conn_type": "slackwebhook", "password": f"http://{HOST}:{slack_port}/hook"}
        monkeypatch.setenv("AIRFLOW_CONN_SLACK", json.dumps(slack))
        events = {"conn_type": "pagerduty_events", "password": "0" * 32}
        monkeypatch.setenv("AIRFLOW_CONN_PAGERDUTY", json.dumps(events))
        monkeypatch.setenv("SSL_CERT_FILE", str(directory / "cert.pem"))
        monkeypatch.setenv("no_proxy", HOST)
        url = f"https://{HOST}:{pagerduty_port}"
        monkeypatch.setattr(pagerduty.EventsApiV2Client, "default_base_url", url)
        try:
            yield inbox
        finally:
            smtp.stop()
