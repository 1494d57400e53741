package units

import (
	"fmt"
	"math"
	"time"

	"github.com/dustin/go-humanize"
)

// Size writes a number of bytes in binary units: 1.5 GiB.
func Size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

// Rate writes bytes a second in decimal units, as networks and drives are rated: 5.0 GB/s.
func Rate(bytesPerSecond float64) string {
	return humanize.Bytes(uint64(max(bytesPerSecond, 0))) + "/s"
}

// Count writes a number with its thousands set apart: 1,281,167.
func Count(n int64) string { return humanize.Comma(n) }

// Plural writes a count of things: 1 file, 2 files.
func Plural(n int64, thing string) string {
	if n == 1 {
		return "1 " + thing
	}
	return Count(n) + " " + thing + "s"
}

// Duration writes a length of time to two or three figures: 850µs, 12ms, 4.2s, 3m05s, 2d04h.
func Duration(d time.Duration) string {
	switch {
	case d <= 0:
		return "0s"
	case d < time.Millisecond:
		return fmt.Sprintf("%dµs", d.Microseconds())
	case d < 10*time.Millisecond:
		return fmt.Sprintf("%.1fms", d.Seconds()*1e3)
	case d < time.Second:
		return fmt.Sprintf("%dms", d.Milliseconds())
	case d < 10*time.Second:
		return fmt.Sprintf("%.1fs", d.Seconds())
	case d < time.Minute:
		return fmt.Sprintf("%ds", d/time.Second)
	case d < time.Hour:
		return fmt.Sprintf("%dm%02ds", d/time.Minute, d%time.Minute/time.Second)
	case d < day:
		return fmt.Sprintf("%dh%02dm", d/time.Hour, d%time.Hour/time.Minute)
	}
	return fmt.Sprintf("%dd%02dh", d/day, d%day/time.Hour)
}

// Seconds writes a number of seconds as Duration does.
func Seconds(s float64) string {
	const longest = 9e9 // what a time.Duration holds
	return Duration(time.Duration(min(s, longest) * float64(time.Second)))
}

// Percent writes a share from 0 to 1 with at most one decimal: 80%, 12.5%.
func Percent(share float64) string {
	return humanize.FtoaWithDigits(math.Round(share*1000)/10, 1) + "%"
}
