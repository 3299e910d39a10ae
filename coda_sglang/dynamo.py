"""`python -m coda_sglang.dynamo`: a Dynamo worker. It takes the flags of `dynamo.sglang`."""

if __name__ == "__main__":
    from coda_sglang.engine.dynamo import run_worker

    run_worker()
