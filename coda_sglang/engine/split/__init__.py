"""Prefill and decode on separate servers.

SGLang's decode server reserves memory for a request before the prefill server may start it, so a
waiting request would hold memory. With Coda, the prefill server runs the door and *calls* each
request just before its prefill. The decode server reserves nothing until that call.
"""
