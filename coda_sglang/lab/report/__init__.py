"""Turns result files into one self-contained HTML page. `page.render_page` is the entry point."""
