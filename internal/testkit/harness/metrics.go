package harness

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// Get fetches /metrics, /healthz or /readyz over the control socket.
func (p *Process) Get(path string) (status int, body string, err error) {
	client := http.Client{Timeout: patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", p.Socket)
		},
	}}
	resp, err := client.Get("http://stagefs" + path)
	if err != nil {
		return 0, "", err
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	return resp.StatusCode, string(data), err
}

// Metrics is one scrape.
type Metrics model.Vector

// Scrape fetches and parses /metrics.
func (p *Process) Scrape() (Metrics, error) {
	status, body, err := p.Get("/metrics")
	if err != nil {
		return nil, err
	}
	if status != http.StatusOK {
		return nil, fmt.Errorf("/metrics answered %d: %s", status, body)
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(body))
	if err != nil {
		return nil, fmt.Errorf("/metrics: %w", err)
	}
	samples, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, slices.Collect(maps.Values(families))...)
	return Metrics(samples), err
}

// Select keeps the series with this full name and these labels, each written NAME=VALUE.
func (m Metrics) Select(name string, labels ...string) (selected Metrics) {
	labels = append([]string{model.MetricNameLabel + "=" + name}, labels...)
	for _, series := range m {
		differs := func(label string) bool {
			key, value, _ := strings.Cut(label, "=")
			return string(series.Metric[model.LabelName(key)]) != value
		}
		if !slices.ContainsFunc(labels, differs) {
			selected = append(selected, series)
		}
	}
	return selected
}

// Sum adds up what Select keeps. Finding no series is an error, so that a misspelt name cannot pass for 0.
func (m Metrics) Sum(name string, labels ...string) (sum float64, err error) {
	selected := m.Select(name, labels...)
	if len(selected) == 0 {
		return 0, fmt.Errorf("/metrics has no series %s with %q", name, labels)
	}
	for _, series := range selected {
		sum += float64(series.Value)
	}
	return sum, nil
}
