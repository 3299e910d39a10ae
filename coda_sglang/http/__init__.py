"""HTTP middleware, routes and error formats that the server and the fleet share."""
