import numpy as np
import pytest

import unsmear as us
from unsmear.formats import text

VALUES, OTHER_VALUES = np.random.default_rng(0).normal(size=(2, 120)).round(4)

TIMES = (np.arange(len(VALUES)) - 60) * 2.5e-11


def format_rows(template):
    return "".join(
        template.format(n=n, t=t, ns=t * 1e9, v=v, w=w) + "\n"
        for n, (t, v, w) in enumerate(zip(TIMES, VALUES, OTHER_VALUES, strict=True))
    )


def format_rows_with_metadata(metadata, template, empty_cells):
    lines = format_rows(template).splitlines(keepends=True)
    return "".join(f"{metadata[n] if n < len(metadata) else empty_cells},{line}" for n, line in enumerate(lines))


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name=None, **options):
        (tmp_path / "scope.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return us.read(tmp_path / "scope.csv", name, **options)

    return write_and_read


# (file content, NAME to select, expected sample rate).
LAYOUTS = {
    "infiniivision": (
        "x-axis,2,3\nsecond,Volt,Volt\n-1.6E-09,,\n" + format_rows("{t:+.5E},{w:+E},{v:+E}") + "+2E-09,,\n",
        "3",
        4e10,
    ),
    "infiniium": ("Revision:,0\nPoints:,120\nXInc:,2.5E-11\nXOrg:,-1.5E-9\nData:,\n" + format_rows(",{v}"), None, 4e10),
    "infiniium one column": ("Points:,120\nXInc:,2.5E-11\nData:,\n" + format_rows("{v}"), None, 4e10),
    "tektronix mso": (
        "Model,MSO64\nSample Interval,2.5e-11\nyOffset,0\n\nLabels,\nTIME,CH1\n" + format_rows("{t:e},{v}"),
        None,
        4e10,
    ),
    "tektronix tbs": (
        format_rows_with_metadata(["Record Length,1.2e+02,", "Source,CH2,"], "   {t:.12f},   {v},", ",,"),
        "ch2",
        4e10,
    ),
    "tektronix dpo": (
        format_rows_with_metadata(['"Record Length",120,"Points"', '"Sample Interval",2.5e-11,s'], "{t:e},{v}", '"",,'),
        None,
        4e10,
    ),
    "rigol ds": (
        "X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-1.5e-09,2.5e-11\n" + format_rows("{n},{w},{v},"),
        "2",
        4e10,
    ),
    "rigol dho": ("CH4V,t0 =-1.5e-09, tInc = 2.500000e-11,\n" + format_rows("{v:e},,"), None, 4e10),
    "rigol mso": (
        "Time(s),CH1(V),CH2(V),t0 = -2e-09s, tInc = 2.5e-11s,\n" + format_rows("{t:.3e},{v},{w},,"),
        "CH1",
        4e10,
    ),
    "r&s rtb": ("in s,C1 in V,C2 in V\n" + format_rows("{t:.7E},{w},{v}"), "C2", 4e10),
    "r&s rtp": (format_rows("{t:g},{v}"), None, 4e10),
    "lecroy": (
        "LECROYHDO9404,30152,Waveform\nSegments,1,SegmentSize,120\nSegment,TrigTime,TimeSinceSegment1\n"
        "#1,28-Dec-2020 13:34:10,0\nTime,Ampl\n" + format_rows("{t:e},{v}"),
        "ampl",
        4e10,
    ),
    "siglent": (
        "Record Length,Analog:120\nSample Rate,4e10\nSource,CH1\nSecond,Volt\n" + format_rows("{t:.12f},{v}"),
        "CH1",
        4e10,
    ),
    "siglent decimated": ("Sample Rate,8e10\nSecond,Volt\n" + format_rows("{t:.12f},{v}"), None, 4e10),
    "siglent coarse times": ("Sample Interval,CH1:2.5e-11\nSecond,Volt\n" + format_rows("{t:.10f},{v}"), None, 4e10),
    "picoscope": ("Time,Channel A\n(ns),(mV)\n\n" + format_rows("{ns:.4f},{v}"), "channel a", 4e10),
    "units twice": ("Time (s),CH1 (V)\ns,V\n" + format_rows("{t:e},{v}"), "CH1", 4e10),
    "pandas": (",0\n" + format_rows("{n},{v}"), None, None),
    "index and time": ("nr,time_ns,volts\n" + format_rows("{n},{ns:.3f},{v}"), None, 4e10),
    "time last": ("volts,Time [µs]\n" + format_rows("{v},{n}"), None, 1e6),
    "dates": ("when,level\n" + format_rows("2024-01-02 10:00:{n:02},{v}"), None, None),
    "totals below": ("t,v\n" + format_rows("{t:e},{v}") + "Mean,0.5\nEnd of file\n", None, 4e10),
    "numbers above": ("120,2\nt,v\n" + format_rows("{t:e},{v}"), None, 4e10),
    "bare column": (format_rows("{v}"), None, None),
    "count below": (format_rows("{v}") + "120 rows\n", None, None),
    "column with header": ("10 km of fibre\nSample rate: 40 GS/s\nVolts\n" + format_rows("{v}"), "volts", 4e10),
    "matlab ascii": (format_rows("   {t:.7e}  {v: .7e}"), None, 4e10),
    "savetxt": ("# Time (ns) Ampl (V)\n" + format_rows("{ns:.3f} {v}"), "Ampl", 4e10),
    "row": (",".join(map(str, VALUES)), None, None),
    "two rows": (",".join(map(str, TIMES)) + "\n" + ",".join(map(str, VALUES)), None, 4e10),
    "typed list": (f"x = {VALUES.tolist()};\n", None, None),
}


def quote_cells(content):
    lines = (line.replace('"', "").split(",") for line in content.splitlines())
    return "\n".join(",".join(f'"{cell}"' for cell in cells) for cells in lines)


REENCODINGS = {
    "as is": lambda content: content,
    "semicolons": lambda content: content.replace(",", ";"),
    "tabs": lambda content: content.replace(",", "\t"),
    "decimal commas": lambda content: content.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda content: quote_cells(content).replace(".", ","),
    "windows": lambda content: "\ufeff" + content.replace("\n", "\r\n"),
    "old mac": lambda content: content.replace("\n", "\r"),
    "utf-16": lambda content: content.encode("utf-16"),
    "cp1252": lambda content: ("Größe ±5 °C\n" + content).encode("cp1252"),
    "title": lambda content: "Run 7, 2024\n\n" + content,
    "empty rows": lambda content: content.replace("\n", "\n\n,,\n"),
    "upper case": lambda content: content.upper().replace("\u039c", "µ"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_in_every_encoding_and_dialect(read_content, layout):
    content, name, rate = LAYOUTS[layout]
    for variant, reencode in REENCODINGS.items():
        is_spaced = layout in ("matlab ascii", "savetxt", "typed list")
        if not (is_spaced and variant == "quoted decimal commas"):
            capture = read_content(reencode(content), name)
            assert (capture.samples.tolist(), capture.rate) == (VALUES.tolist(), rate), variant


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (format_rows("{v}{w:+}i"), None),
        (format_rows(" ({v:e}{w:+e}j)"), None),
        (format_rows("{v} {w:+}i").replace(" +", " + ").replace(" -", " - "), None),
        (format_rows("{t:e},{v}{w:+}i,1+1i"), "1"),
        ("I,Q\n" + format_rows("{v},{w}"), None),
        ("time,rx_imag,rx_real\n" + format_rows("{t:e},{w},{v}"), None),
        (format_rows("{v},{w}"), "iq"),
        ("t,A,B,C\n" + format_rows("{t:e},{w},0.5,{v}"), "c + a"),
        (format_rows("{v}\n{w}"), "IQ"),
        ("IQ_span,1e6\nTIME,REF6\n" + format_rows("{n}.0,{v}\n{n}.5,{w}"), None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_complex_samples_are_parsed(read_content, content, name):
    np.testing.assert_array_equal(read_content(content, name).samples, VALUES + 1j * OTHER_VALUES)


@pytest.mark.parametrize(
    ("content", "symbols"),
    [
        ("0132", [0, 1, 3, 2]),
        ("Pattern\n" + "3120" * 8 + "\n" + "3120" * 8 + "\n01\n", [3, 1, 2, 0] * 16 + [0, 1]),
        ("00\n01\n11\n10\n", [0, 0, 0, 1, 1, 1, 1, 0]),
        ("0 1 3 2\n", [0, 1, 3, 2]),
        ("10\n12\n15\n11\n", [10, 12, 15, 11]),
        ("-3, 1, 3, -1,", [-3, 1, 3, -1]),
    ],
)
def test_reference_symbols_are_parsed(read_content, content, symbols):
    assert read_content(content).samples.tolist() == symbols


def test_ambiguous_files_name_an_option_that_then_reads_them(read_content):
    with pytest.raises(us.InputError, match=r"I/Q or two channels.*scope\.csv:1.*scope\.csv:iq"):
        read_content(format_rows("{v},{w}"))
    with pytest.raises(us.InputError, match=r"scope\.csv:CH1 \(from CH1, CH2\)"):
        read_content("t,CH1,CH2\n" + format_rows("{t:e},{v},{w}"))
    pairs = "1,5\n3,25\n2,75\n1,25\n"
    with pytest.raises(us.InputError, match="--format decimal-comma"):
        read_content(pairs)
    assert read_content(pairs, format="decimal-comma").samples.tolist() == [1.5, 3.25, 2.75, 1.25]
    assert read_content("Volt\n" + pairs).samples.tolist() == [1.5, 3.25, 2.75, 1.25]
    assert read_content(pairs, "2").samples.tolist() == [5, 25, 75, 25]
    counts = "".join(f"{n};{count:,}\n" for n, count in enumerate((abs(VALUES) * 1500).astype(int)))
    with pytest.raises(us.InputError, match=r"thousands.*--format decimal-comma"):
        read_content(counts)
    assert len(read_content(counts, format="decimal-comma").samples) == len(VALUES)


def replace_line(line_number, replacement):
    lines = ("t,v\n" + format_rows("{t:e},{v}")).splitlines()
    return "\n".join([*lines[: line_number - 1], replacement, *lines[line_number:]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *((replace_line(line, "1e-9,oops"), f"line {line} has 'oops'") for line in (2, 3, 50, 121)),
        (replace_line(50, "1e-9,"), "line 50 has no value in column 2"),
        (replace_line(50, "1e-9,1,5"), "line 50 has more cells"),
        (replace_line(50, "t,v"), "line 50 has 't'"),
        (replace_line(121, "1.4e-0"), "line 121 .*truncated"),
        (replace_line(121, "1.4e-09,"), "line 121 .*truncated"),
        (format_rows("{v}") + "#N/A\n" + format_rows("{v}"), "line 121 has '#N/A'"),
        (format_rows("{v}") + "15 mV\n" + format_rows("{v}"), "line 121"),
        (format_rows("{v}") + "-1.5e-", "line 121"),
        (format_rows("{t:e},{v} mV"), "without units"),
        ("t,v\n" + format_rows("{t:e},({n}.5)"), "not a plain number"),
        ("t;v\n" + format_rows("{n}.000;{n},25"), "not a plain number"),
        ("t,v\n" + format_rows("{t:e},overload"), "times but no samples"),
        ("0,1,x,3,1,2", "value 3"),
        ("01320132013201320132x01\n", "no numeric block"),
        ("", "no numeric block"),
        ("time,volts\n", "no numeric block"),
        (np.arange(999, dtype="<f4").tobytes(), "not text"),
    ],
    ids=lambda value: str(value)[-24:].encode().hex()[-8:],
)
def test_malformed_file_is_rejected_with_line_number(read_content, content, cause):
    with pytest.raises(us.InputError, match=cause):
        read_content(content)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (replace_line(50, ""), "gap before sample 48"),
        ("t,v\n" + 2 * format_rows("{t:e},{v}"), "gap before sample 120"),
        ("t,v\n" + format_rows("{w},{v}"), "not evenly spaced"),
        ("Record Length,500\n" + format_rows("{t:e},{v}"), "120 of the 500"),
    ],
    ids=["gap", "segments", "irregular", "short"],
)
def test_missing_samples_log_warning(read_content, caplog, content, warning):
    (message,) = read_content(content).warnings
    assert warning in message
    assert caplog.messages == [message]


def test_chunked_parsing_reads_long_file_and_locates_errors(read_content):
    content = "fs = 1 MHz\n" + format_rows("{v:.12f},{w:.12f}") * 1500
    capture = read_content(content + "# the end\n" + format_rows("{v},{w}"), "2")
    np.testing.assert_array_equal(capture.samples, np.tile(OTHER_VALUES, 1501))
    assert capture.rate == 1e6
    with pytest.raises(us.InputError, match="line 180002 "):
        read_content(content + "1,x\n1,2\n", "2")


def test_a_long_row_is_one_signal(read_content):
    np.testing.assert_array_equal(
        read_content(",".join(map(str, VALUES.tolist() * 1000))).samples, np.tile(VALUES, 1000)
    )


def test_text_above_size_limit_is_rejected_before_reading(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(text.MAX_TEXT_BYTES + 1)
    with pytest.raises(us.InputError, match="limited to 4 GiB"):
        us.read(tmp_path / "huge.csv")
