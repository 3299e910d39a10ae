import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from coda_sglang.cli import main


class EarlierServer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        status = {"version": "0.2.0", "settings": {}, "features": {}, "workers": [{}]}
        self.wfile.write(json.dumps(status).encode())


@pytest.mark.parametrize("command", [["status"], ["explain", "a-request"]])
def test_a_server_of_another_release_is_named(command, capsys):
    with HTTPServer(("127.0.0.1", 0), EarlierServer) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert main([*command, "--url", f"127.0.0.1:{server.server_port}"]) == 1
    assert "runs Coda 0.2.0, and this command is of" in capsys.readouterr().err
