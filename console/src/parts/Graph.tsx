/** A map that lays itself out. Each box that leads somewhere is a link, so Tab goes through them. */

import dagre from "@dagrejs/dagre";
import {
  BaseEdge,
  Controls,
  type Edge,
  type EdgeProps,
  Handle,
  MarkerType,
  type Node,
  type NodeProps,
  Position,
  ReactFlow,
  useReactFlow,
} from "@xyflow/react";
import "@xyflow/react/dist/style.css";
import { useEffect, useMemo } from "react";

export type Box = {
  id: string;
  title: string;
  /** An event is a small pill. Anything else has a status, and lines above and below its title. */
  status?: string;
  above?: string;
  below?: string;
  href?: string;
  chosen?: boolean;
};

export type Arrow = { from: string; to: string; label?: string; dashed?: boolean };

type Props = { name: string; boxes: Box[]; arrows: Arrow[]; direction?: "LR" | "TB" };
type Point = { x: number; y: number };
type Placed = Point & { width: number; height: number };

const MOST_BOXES = 600;
const FIT = { padding: "16px" as const, maxZoom: 1.1 };

function size(box: Box) {
  if (!box.status) return { width: Math.min(box.title.length * 7.3 + 26, 240), height: 28 };
  return { width: 176, height: box.above ? 70 : 54 };
}

function BoxNode({ data: box }: NodeProps<Node<Box>>) {
  const Tag = box.href ? "a" : "div";
  const title = [box.above, box.title, box.below].filter(Boolean).join(", ");
  return (
    <Tag className={box.status ? `box ${box.status}` : "pill"} href={box.href} aria-current={box.chosen} title={title}>
      <Handle type="target" position={Position.Left} isConnectable={false} />
      {box.above && <small>{box.above}</small>}
      <strong>{box.title}</strong>
      {box.below && <small className="state">{box.below}</small>}
      <Handle type="source" position={Position.Right} isConnectable={false} />
    </Tag>
  );
}

function ArrowEdge({ data, markerEnd, label, style }: EdgeProps<Edge<{ path: string; middle: Point }>>) {
  const { path, middle } = data!;
  return <BaseEdge path={path} markerEnd={markerEnd} style={style} label={label} labelX={middle.x} labelY={middle.y} />;
}

/** From one box's far side to the next one's near side, through the layout's points, which go around other boxes. */
function route(from: Placed, to: Placed, points: Point[], direction: Props["direction"]) {
  const [axis, extent] = direction === "TB" ? (["y", "height"] as const) : (["x", "width"] as const);
  const side = (box: Placed, sign: number) => ({ x: box.x, y: box.y, [axis]: box[axis] + (sign * box[extent]) / 2 });
  const middle = points[points.length >> 1];
  if (from[axis] >= to[axis]) return { middle, path: `M${points.map(({ x, y }) => `${x},${y}`).join(" L")}` };
  const stops = [side(from, 1), ...(points.length > 3 ? points.slice(1, -1) : []), side(to, -1)];
  const curves = stops.slice(1).map((point, index) => {
    const halfway = { [axis]: (stops[index][axis] + point[axis]) / 2 };
    return `C${[{ ...stops[index], ...halfway }, { ...point, ...halfway }, point].map(({ x, y }) => `${x},${y}`)}`;
  });
  return { middle, path: `M${stops[0].x},${stops[0].y} ${curves.join(" ")}` };
}

const NODE_TYPES = { box: BoxNode };
const EDGE_TYPES = { arrow: ArrowEdge };

function layOut(boxes: Box[], arrows: Arrow[], rankdir: Props["direction"]) {
  const graph = new dagre.graphlib.Graph({ multigraph: true });
  graph.setGraph({ rankdir, nodesep: 18, ranksep: 44, edgesep: 10 });
  for (const box of boxes) graph.setNode(box.id, size(box));
  for (const [index, arrow] of arrows.entries()) {
    const room = arrow.label ? { width: arrow.label.length * 5.5, height: 14, labelpos: "c" } : {};
    graph.setEdge(arrow.from, arrow.to, room, String(index));
  }
  dagre.layout(graph);
  return graph;
}

function Refit({ shape }: { shape: string }) {
  const flow = useReactFlow();
  useEffect(() => void flow.fitView(FIT), [flow, shape]);
  return null;
}

export function Graph(props: Props) {
  if (props.boxes.length > MOST_BOXES) return <p className="quiet">It is too large to draw. The list has all of it.</p>;
  return <Drawn {...props} />;
}

function Drawn({ name, boxes, arrows: all, direction = "LR" }: Props) {
  const ids = new Set(boxes.map((box) => box.id));
  const arrows = all.filter((arrow) => ids.has(arrow.from) && ids.has(arrow.to));
  const shape = JSON.stringify([boxes.map((box) => [box.id, size(box)]), arrows]);
  const graph = useMemo(() => layOut(boxes, arrows, direction), [shape]);
  const nodes = boxes.map((box) => {
    const { x, y, width, height } = graph.node(box.id);
    const position = { x: x - width / 2, y: y - height / 2 };
    return { id: box.id, type: "box", position, width, height, measured: { width, height }, data: box };
  });
  const edges = arrows.map((arrow, index) => ({
    id: String(index),
    type: "arrow",
    source: arrow.from,
    target: arrow.to,
    label: arrow.label,
    data: route(
      graph.node(arrow.from),
      graph.node(arrow.to),
      graph.edge(arrow.from, arrow.to, String(index)).points,
      direction,
    ),
    style: arrow.dashed ? { strokeDasharray: "4 4" } : undefined,
    markerEnd: { type: MarkerType.ArrowClosed },
  }));
  const height = Math.min(Math.max(graph.graph().height + 60, 170), 560);
  return (
    <section className="graph" aria-label={name} style={{ height }}>
      <ReactFlow
        nodes={nodes}
        edges={edges}
        nodeTypes={NODE_TYPES}
        edgeTypes={EDGE_TYPES}
        nodesDraggable={false}
        nodesConnectable={false}
        nodesFocusable={false}
        edgesFocusable={false}
        zoomOnScroll={false}
        preventScrolling={false}
        minZoom={0.1}
        fitView
        fitViewOptions={FIT}
      >
        <Controls showInteractive={false} orientation="horizontal" fitViewOptions={FIT} />
        <Refit shape={shape} />
      </ReactFlow>
    </section>
  );
}
