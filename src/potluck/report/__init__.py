"""From loaders' profiles to a verdict, and to the page that shows it. It knows neither torch nor sockets."""
