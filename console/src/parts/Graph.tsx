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

const MOST_BOXES = 600;
const FIT = { padding: 0.06, maxZoom: 1.1 };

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

/** Through the layout's own points, which go around other boxes. */
function ArrowEdge({ data, markerEnd, label, style }: EdgeProps<Edge<{ points: Point[] }>>) {
  const [first, ...rest] = data!.points;
  const curves = rest.map((point, index) => {
    const next = rest[index + 1];
    return next
      ? `Q${point.x},${point.y} ${(point.x + next.x) / 2},${(point.y + next.y) / 2}`
      : `L${point.x},${point.y}`;
  });
  const middle = data!.points[data!.points.length >> 1];
  const path = `M${first.x},${first.y} ${curves.join(" ")}`;
  return <BaseEdge path={path} markerEnd={markerEnd} style={style} label={label} labelX={middle.x} labelY={middle.y} />;
}

const NODE_TYPES = { box: BoxNode };
const EDGE_TYPES = { arrow: ArrowEdge };

function layOut(boxes: Box[], arrows: Arrow[], rankdir: Props["direction"]) {
  const graph = new dagre.graphlib.Graph({ multigraph: true });
  graph.setGraph({ rankdir, nodesep: 18, ranksep: 34, edgesep: 10 });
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
    data: { points: graph.edge(arrow.from, arrow.to, String(index)).points as Point[] },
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
