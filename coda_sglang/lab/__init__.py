"""The laboratory: traces, load generation, simulation, planning and reports. No server loads it."""
