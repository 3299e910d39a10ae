"""Keep-alives and stream framing, shared by the server and the fleet."""
