"""Prefill and decode on separate servers.

SGLang's decode server reserves memory for a request before the prefill server may start it. So
that a wait holds none, the prefill server keeps the door and *calls* each request just before its
turn, and the decode server reserves nothing until then.
"""
