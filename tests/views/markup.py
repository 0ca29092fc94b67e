"""Reads a view as a browser would."""

import html.parser

TAGS = {"div", "b", "table", "tr", "th", "td", "pre", "span"}


class Page(html.parser.HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.rows, self.spans, self.verbatim, self.text, self._open = [], [], "", "", []
        self.feed(shown._repr_html_())
        assert not self._open

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS and dict(attributes).keys() <= {"style", "class", "colspan"}
        self._open.append(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("th", "td"):
            self.rows[-1].append("")
        if tag == "span":
            self.spans.append(["", bool(attributes)])
        self._starts_pre = tag == "pre"

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        data, self._starts_pre = data.removeprefix("\n") if self._starts_pre else data, False
        self.text += data
        self.verbatim += data * ("pre" in self._open)
        if {"th", "td"} & {*self._open}:
            self.rows[-1][-1] += data
        if "span" in self._open:
            self.spans[-1][0] += data
