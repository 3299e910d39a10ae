"""The only package that imports SGLang: reads its state and applies the policy's decisions."""
