package units

import (
	"strings"
	"testing"
	"time"
)

// table checks the values of good inputs, and a part of the message for bad ones.
func table[T comparable](t *testing.T, parse func(string) (T, error), good map[string]T, bad map[string]string) {
	t.Helper()
	for in, want := range good {
		if got, err := parse(in); err != nil || got != want {
			t.Errorf("%q gave %v, %v; want %v", in, got, err, want)
		}
	}
	for in, want := range bad {
		if got, err := parse(in); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, %v; want an error with %q", in, got, err, want)
		}
	}
}

func TestSize(t *testing.T) {
	table(t, ParseSize, map[string]int64{
		"500G": 500 << 30, "500 GiB": 500 << 30, "500Gi": 500 << 30, "500gb": 500e9, "1.5TB": 1.5e12, " 1.5\u00a0TiB ": 3 << 39,
		"110 kB": 110_000, "0": 0, "1_000_000": 1e6, "1e6": 1e6, "12 bytes": 12, ".5M": 1 << 19,
	}, map[string]string{
		"": "not a size", "G": "not a size", "1,5TB": "comma", "1,500G": "comma", "-1G": "negative", "0.8": "not a size",
		"5 X": "not a size", "5G 3M": "not a size", "1 000 G": "not a size", "9000000P": "too large", "NaN": "not a size", "80%": "not a size",
	})
}

func TestShare(t *testing.T) {
	table(t, ParseShare, map[string]float64{"80%": 0.8, "12.5 %": 0.125, "100%": 1, "0%": 0},
		map[string]string{"101%": "0% to 100%", "%": "not a share", "80": "not a share"})
}

func TestRate(t *testing.T) {
	table(t, ParseRate, map[string]int64{
		"200MB": 200e6, "200MB/s": 200e6, "200 MiB/s": 200 << 20, "200M": 200 << 20, "200MBps": 200e6, "200mb/s": 200e6,
		"10Gbit/s": 1.25e9, "10Gbps": 1.25e9, "0": 0, "Off": 0,
	}, map[string]string{"200Mb/s": "bits or bytes", "200MB/h": "not a rate", "fast": "not a rate", "0.1": "too small"})
}

func TestCounts(t *testing.T) {
	table(t, ParseFrequency, map[string]int64{"2000": 2000, "2k/s": 2000, "1.5k": 1500, "none": 0},
		map[string]string{"1.5": "whole number", "2,000": "comma", "-1": "negative", "2 KiB": "whole number"})
}

func TestDuration(t *testing.T) {
	table(t, ParseDuration, map[string]time.Duration{
		"90s": 90 * time.Second, "2h": 2 * time.Hour, "7d": 7 * day, "1d12h": 36 * time.Hour, "1d 12h": 36 * time.Hour,
		"1.5 hours": 90 * time.Minute, "30 min": 30 * time.Minute, "250ms": 250 * time.Millisecond, "0": 0, "2w": 14 * day,
	}, map[string]string{
		"90": "write 90s, 90m or 90h", "": "not a duration", "1h30": "not a duration", "-5s": "negative",
		"1:30:00": "not a duration", "999999d": "too large",
	})
}

func TestFormats(t *testing.T) {
	for want, got := range map[string]string{
		"850µs": Duration(850 * time.Microsecond), "1.2ms": Seconds(0.00123), "4.2s": Seconds(4.2), "3m05s": Seconds(185),
		"2d04h": Duration(52 * time.Hour), "104166d16h": Seconds(1e30), "5.0 GB/s": Rate(5e9), "1.5 GiB": Size(3 << 29),
		"1 file": Plural(1, "file"), "1,000 files": Plural(1000, "file"), "80%": Percent(0.8), "100%": Percent(1), "0%": Percent(0), "12.5%": Percent(0.125),
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
