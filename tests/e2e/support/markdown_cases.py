"""Markdown, and the nodes that the page must make of it. `dir`, `title`, `target` and `rel` are left out."""

CASES = {
    "a *b* **c** ***d*** ~~e~~ `f`": "<p>a <em>b</em> <strong>c</strong> <em><strong>d</strong></em> <del>e</del> "
    "<code>f</code></p>",
    "*a **b** c* *a**b**c*": "<p><em>a <strong>b</strong> c</em> <em>a<strong>b</strong>c</em></p>",
    "snake_case_name, 2 * 3 * 4, _it_, ____, **open": "<p>snake_case_name, 2 * 3 * 4, <em>it</em>, ____, **open</p>",
    "**注意：**这里": "<p><strong>注意：</strong>这里</p>",
    "\\*a\\* `` `*b*` `` `c\\` &lt;&#65;&bogus;": "<p>*a* <code>`*b*`</code> <code>c\\</code> &lt;A&amp;bogus;</p>",
    "one\r\ntwo  \r\n\r\nthree": "<p>one<br>two</p><p>three</p>",
    "# A #\n### C#\n#no\n\nB\n---\n***": "<h3>A</h3><h5>C#</h5><p>#no</p><h4>B</h4><hr>",
    "> a\n> > b\n>\n> - c":
    "<blockquote><p>a</p><blockquote><p>b</p></blockquote><ul><li><p>c</p></li></ul></blockquote>",
    "3. a\n  - b\n\t\t- c\n\n4. d\nmore\n\ne":
    '<ol start="3"><li><p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li>'
    "</ul></li><li><p>d<br>more</p></li></ol><p>e</p>",
    "a\n- [x] b\n1. c": '<p>a</p><ul><li class="task"><p>☑ b</p></li></ul><ol><li><p>c</p></li></ol>',
    "1. a\n   ```make\n   all:\n   \tcc\n\n   ```\n2. b": "<ol><li><p>a</p><pre><code>all:\n\tcc\n</code></pre></li>"
    "<li><p>b</p></li></ol>",
    "````\n```\n<b>*a*\n````\n~~~\nnever closed": "<pre><code>```\n&lt;b&gt;*a*</code></pre><pre><code>never closed"
    "</code></pre>",
    "    indented\n\n```py\nif x1 == '#': 2 # b\n```":
    '<pre><code>indented</code></pre><pre><code><span class="keyword">'
    'if</span> x1 == <span class="string">\'#\'</span>: <span class="number">2</span> <span class="comment"># b</span>'
    "</code></pre>",
    "x\n| a | b |\n|:-:|--:|\n| `c\\|d` | e<br>f |\nend":
    '<p>x</p><div class="table"><table><thead><tr><th class="center">'
    'a</th><th class="right">b</th></tr></thead><tbody><tr><td class="center"><code>c|d</code></td><td class="right">e'
    "<br>f</td></tr></tbody></table></div><p>end</p>",
    "a | b\nc | d<br>": "<p>a | b<br>c | d&lt;br&gt;</p>",
    '[*a*](https://a.test/b_(c) "t") <mailto:a@a.test>': '<p><a href="https://a.test/b_(c)"><em>a</em></a> '
    '<a href="mailto:a@a.test">mailto:a@a.test</a></p>',
    "(https://a.test/a_b_c). [https://b.test](http://c.test)":
    '<p>(<a href="https://a.test/a_b_c">https://a.test/a_b_c'
    '</a>). <a href="http://c.test/">https://b.test</a></p>',
    "![a](https://a.test/i.png) [b](/status) [c](//a.test) [d](JavaScript:x) [e](data:,x)":
    '<p><a href="https://a.test/'
    'i.png">Image: a</a> [b](/status) [c](//a.test) [d](JavaScript:x) [e](data:,x)</p>',
    "$5 and $10, $HOME/$USER": "<p>$5 and $10, $HOME/$USER</p>",
    "\\(\\frac12 \\alpha_i^2\\)":
    "<p><math><mrow><mfrac><mn>1</mn><mn>2</mn></mfrac><msubsup><mi>α</mi><mi>i</mi><mn>2</mn>"
    "</msubsup></mrow></math></p>",
    "$$\n+ 12.5\n$$":
    '<p><span class="formula"><math display="block"><mrow><mo stretchy="false">+</mo><mn>12.5</mn></mrow>'
    "</math></span></p>",
    "$\\href{javascript:x}{a_1}$": "<p><code>\\href{javascript:x}{a_1}</code></p>",
}  # fmt: skip

# Random texts are made of these.
PIECES = [
    *"*_`~[]()<>|\\$#-&!{}^ \t\n\n\na1é😀\u2028\0", "**", "```", "```js\n", "\n- ", "\n1. ",
    "\n> ", "\n  ", "\n\n", "](",
    "![", "https://a.test/", "javascript:x", "<script>", "<img src=x>", "<br>", "&#x3c;", "&#0;",
    "|-|-|\n", "|a|b|\n", "$$",
    "\\(", "\\)", "\\[", "\\]", "\\frac", "\\left", "\\right", "\\begin{cases}", "\\end{cases}",
    "\\text{", "__proto__",
]  # fmt: skip

# (start, what is repeated, end): each has made some reader of Markdown take quadratic time, or run out of stack.
HOSTILE = [
    ("", "*a ", ""), ("", "*a _b ", "c* " * 999), ("", "[", "a"), ("", "[a](", ""),
    ("", "![[a]", ""), ("", '[a](b "', ""),
    ("", "> ", "a"), ("", "- ", "a"), ("a", "`", ""), ("", "\\(a", ""), ("", "$a ", ""), ("", "<http:", ""),
    ("# a", " ", "b"), ("# a", " #", "b"), ("- a", "\n", "b"), ("", "a|", "\nb|"),
    ("http://a", ".", ","), ("$", "{", "$"),
    ("```c\n", "/* ", ""), ("```c\n", '"\\', ""), ("a", " ", "b\n--"), ("```", "~", "\u2028`"),
]  # fmt: skip
