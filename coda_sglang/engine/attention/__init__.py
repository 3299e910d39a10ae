"""Joins the attention planner and kernels to SGLang's attention back ends."""
