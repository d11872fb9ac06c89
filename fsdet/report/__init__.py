"""Result tables, charts and the HTML report."""
