"""A network as a dynamical system: fixed points, stability, bifurcations and chaos."""
