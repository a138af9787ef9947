"""Tables, figures and a web page, from saved scores. Nothing here needs torch."""
