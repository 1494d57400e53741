// Command dashboard prints the Grafana dashboard for a fleet of stagefs nodes.
// It is a module of its own, so that the SDK stays out of the stagefs binary.
// After a change, run: go run . > stagefs.json
package main

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/grafana/grafana-foundation-sdk/go/cog"
	"github.com/grafana/grafana-foundation-sdk/go/common"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
	"github.com/grafana/grafana-foundation-sdk/go/prometheus"
	"github.com/grafana/grafana-foundation-sdk/go/table"
	"github.com/grafana/grafana-foundation-sdk/go/timeseries"
)

const (
	gridWidth   = 24
	panelHeight = 8
)

func main() {
	out, err := render()
	if err == nil {
		_, err = os.Stdout.Write(out)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "dashboard:", err)
		os.Exit(1)
	}
}

func render() ([]byte, error) {
	//nolint:staticcheck // the first schema is the one that every Grafana imports
	b := dashboard.NewDashboardBuilder("stagefs fleet").
		Uid("stagefs-fleet").
		Tags([]string{"stagefs"}).
		Refresh("30s").
		Time("now-6h", "now").
		Tooltip(dashboard.DashboardCursorSyncCrosshair).
		WithVariable(dashboard.NewDatasourceVariableBuilder("datasource").Label("Prometheus").Type("prometheus")).
		WithVariable(variable("instance", "Node", "stagefs_build_info")).
		WithVariable(variable("dataset", "Dataset", "stagefs_version_bytes"))
	id := uint32(0)
	for _, r := range rows() {
		id++
		b.WithRow(dashboard.NewRowBuilder(r.title).Id(id))
		for _, p := range r.panels {
			id++
			span := uint32(gridWidth / r.across)
			if p.columns != nil {
				b.WithPanel(p.table().Id(id).Span(span).Height(panelHeight))
			} else {
				b.WithPanel(p.graph().Id(id).Span(span).Height(panelHeight))
			}
		}
	}
	d, err := b.Build()
	if err != nil {
		return nil, err
	}
	out, err := json.MarshalIndent(d, "", "  ")
	return append(out, '\n'), err
}

func datasource() common.DataSourceRef {
	return common.DataSourceRef{Type: cog.ToPtr("prometheus"), Uid: cog.ToPtr("${datasource}")}
}

func variable(label, title, metric string) *dashboard.QueryVariableBuilder {
	return dashboard.NewQueryVariableBuilder(label).
		Label(title).
		Datasource(datasource()).
		Query(dashboard.StringOrMap{String: cog.ToPtr(fmt.Sprintf("label_values(%s, %s)", metric, label))}).
		Refresh(dashboard.VariableRefreshOnTimeRangeChanged).
		Sort(dashboard.VariableSortAlphabeticalAsc).
		Multi(true).
		IncludeAll(true).
		AllValue(".*").
		Current(dashboard.VariableOption{
			Text:  dashboard.StringOrArrayOfString{String: cog.ToPtr("All")},
			Value: dashboard.StringOrArrayOfString{String: cog.ToPtr("$__all")},
		})
}

func (q query) target(n int) *prometheus.DataqueryBuilder {
	return prometheus.NewDataqueryBuilder().RefId(string(rune('A' + n))).Expr(q.expr)
}

func (p panel) graph() *timeseries.PanelBuilder {
	b := timeseries.NewPanelBuilder().
		Title(p.title).
		Description(p.help).
		Datasource(datasource()).
		Unit(p.unit).
		Min(0).
		Tooltip(common.NewVizTooltipOptionsBuilder().Mode(common.TooltipDisplayModeMulti).Sort(common.SortOrderDescending)).
		Legend(common.NewVizLegendOptionsBuilder().
			ShowLegend(true).
			DisplayMode(common.LegendDisplayModeTable).
			Placement(common.LegendPlacementBottom).
			Calcs([]string{"lastNotNull"}))
	if p.unit == "percentunit" {
		b.Max(1)
	}
	if p.one != "" {
		mapping := dashboard.NewValueMap()
		mapping.Options = map[string]dashboard.ValueMappingResult{"1": {Text: &p.one}}
		b.Mappings([]dashboard.ValueMapping{{ValueMap: mapping}})
	}
	for n, q := range p.queries {
		b.WithTarget(q.target(n).Range().LegendFormat(q.legend))
	}
	return b
}

func (p panel) table() *table.PanelBuilder {
	type names struct {
		Names []string `json:"names"`
	}
	b := table.NewPanelBuilder().
		Title(p.title).
		Description(p.help).
		Datasource(datasource()).
		Unit(p.unit).
		WithTransformation(dashboard.DataTransformerConfig{
			Id:      "filterFieldsByName",
			Options: map[string]names{"include": {p.columns}},
		})
	for n, q := range p.queries {
		b.WithTarget(q.target(n).Instant().Format(prometheus.PromQueryFormatTable))
	}
	return b
}
