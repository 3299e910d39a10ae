"""Two Coda replicas behind one address: `examples/fleet.sh --app-dir examples fleet:app`."""

from coda_sglang.fleet import build_app

app = build_app(
    {
        "replicas": 2,
        "server": {
            "model_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
            # Leave this out to give each replica a GPU.
            "device": "cpu",
            "enable_hierarchical_cache": True,
        },
    }
)
